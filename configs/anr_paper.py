"""TNF to the letter of its paper. Unguarded, it is apt to call everything healthy."""

from ml_collections import ConfigDict

from tnf_jax.config_files import load_config


def get_config() -> ConfigDict:
    config = load_config("anr")
    config.loss.guard = False
    config.model.context_dropout = 0.0
    config.train.schedule = "step"
    config.train.flips = False
    config.train.colour_jitter = 0.0
    config.predict.calibrate = False
    return config
