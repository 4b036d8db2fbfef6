"""Baseline: symmetric cross-entropy (Wang et al. 2019)."""

from ml_collections import ConfigDict

from tnf_jax.config_files import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.loss.name = "sce"
    return config
