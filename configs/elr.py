"""Baseline: early-learning regularisation (Liu et al. 2020)."""

from ml_collections import ConfigDict

from tnf_jax.config_files import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.loss.name = "elr"
    return config
