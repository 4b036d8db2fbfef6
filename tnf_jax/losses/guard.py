"""The collapse guard.

Grade 0 is one of the two labels of every tile, so a model that calls everything healthy has no NR
loss. The guard estimates how many labels are wrong, and lets only that many be rectified.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

HISTORY_TILES = 1024
MAX_BENIGN_INSIDE = 0.5
MAX_TUMOUR_OUTSIDE = 0.2
EMPTY, INSIDE, OUTSIDE, HEALTHY_SLIDE = range(4)


class History(NamedTuple):
    """The latest training tiles."""

    scores: Float[Array, " N"]  # 1 − P_0
    places: Int[Array, " N"]

    @classmethod
    def empty(cls, batch_size: int) -> "History":
        size = max(HISTORY_TILES, batch_size)
        return cls(jnp.zeros(size, jnp.float32), jnp.full(size, EMPTY, jnp.int32))

    def add(self, scores: Array, labels: Array, reversed_labels: Array) -> "History":
        places = jnp.where(reversed_labels > 0, OUTSIDE, HEALTHY_SLIDE)
        places = jnp.where(labels > 0, INSIDE, places).astype(jnp.int32)
        size = len(self.scores)
        return History(
            jnp.concatenate([self.scores, scores])[-size:],
            jnp.concatenate([self.places, places])[-size:],
        )


def noise_shares(history: History) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The benign share inside outlines, and the tumour share outside them.

    Half of all benign tiles score below the benign median and hardly any tumour does, so the
    benign share inside is twice the share below it. Outside is the mirror image. Each median is
    taken from a group that holds some of the other kind, so the two estimates refine each other.
    """
    inside = jnp.where(history.places == INSIDE, history.scores, jnp.nan)
    outside = jnp.where(history.places == OUTSIDE, history.scores, jnp.nan)

    def twice_share(hits: Array, place: int, cap: float) -> Array:
        return jnp.minimum(2 * hits.sum() / jnp.maximum((history.places == place).sum(), 1), cap)

    tumour_outside = jnp.zeros(())
    for _ in range(2):
        benign_median = jnp.nanquantile(outside, (1 - tumour_outside) / 2)
        benign_inside = twice_share(inside < benign_median, INSIDE, MAX_BENIGN_INSIDE)
        tumour_median = jnp.nanquantile(inside, (1 + benign_inside) / 2)
        tumour_outside = twice_share(outside > tumour_median, OUTSIDE, MAX_TUMOUR_OUTSIDE)
    return benign_inside, tumour_outside


def may_rectify(
    p: Float[Array, " B"], labels: Array, reversed_labels: Array, shares: tuple[Array, Array]
) -> Bool[Array, " B"]:
    """Within each annotated class, the given share of tiles whose labels look least likely."""
    doubtful = labels != reversed_labels
    peers = (labels[:, None] == labels[None, :]) & doubtful[None, :]
    order = jnp.arange(len(p))
    tied_before = (p[None, :] == p[:, None]) & (order[None, :] < order[:, None])
    rank = (peers & ((p[None, :] < p[:, None]) | tied_before)).sum(axis=1)
    return doubtful & (rank + 0.5 < peers.sum(axis=1) * jnp.where(labels > 0, *shares))
