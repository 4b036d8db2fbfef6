"""A small head on frozen ImageNet features. They are computed once; training then takes seconds."""

from ml_collections import ConfigDict

from tnf_jax.config_files import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.frozen = True
    config.loss.name = "mixture"
    config.train.draws_per_slide = 256
    return config
