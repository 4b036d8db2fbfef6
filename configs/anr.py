"""TNF in full: the NR loss with α from the feature polymer, guarded against collapse."""

from ml_collections import ConfigDict

from tnf_jax.config_files import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.loss.name = "anr"
    config.model.context = True
    return config
