"""Losses for noisy labels."""

import pkgutil
from collections.abc import Callable

from jaxtyping import Array

from data_prep.errors import InputError
from tnf_jax.config import LossSettings
from tnf_jax.losses import methods
from tnf_jax.losses.methods import Evidence
from tnf_jax.losses.nr import nr_loss

__all__ = ["Evidence", "find_loss", "nr_loss"]


def find_loss(name: str) -> Callable[[Evidence, LossSettings], Array]:
    if ":" not in name:
        return getattr(methods, name.removesuffix("+"))  # ELR+ differs in the step, not the loss
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"The setting loss.name names {name}, which cannot be imported ({error}). "
            "Put its folder on PYTHONPATH."
        ) from error
