"""The recipe to pick."""

from ml_collections import ConfigDict

from tnf_jax.config_files import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.loss.name = "mixture"
    config.train.average_share = 0.2
    config.predict.pool_grades = True
    return config
