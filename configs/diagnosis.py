"""The diagnosis paper: a preliminary model, screening by patch, then dynamic label smoothing."""

from ml_collections import ConfigDict

from tnf_jax.config_files import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.mpp = 0.5
    config.data.stain = "macenko"
    config.data.min_distance_tiles = 1.4
    config.model.binary = True
    config.screen.by = "patch"
    config.loss.name = "dls"
    config.loss.epsilon = 0.2
    config.train.optimizer = "adam"
    config.train.learning_rate = 1e-4
    config.train.weight_decay = 0.0
    config.train.schedule = "constant"
    return config
