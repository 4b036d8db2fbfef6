"""Baseline: generalised cross-entropy (Zhang and Sabuncu 2018)."""

from ml_collections import ConfigDict

from tnf_jax.config_files import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.loss.name = "gce"
    return config
