"""The NR loss with a constant α, and the feature polymer."""

from ml_collections import ConfigDict

from tnf_jax.config_files import load_config


def get_config() -> ConfigDict:
    config = load_config("cnr")
    config.model.context = True
    return config
