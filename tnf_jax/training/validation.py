"""Scoring a network on shard records during and after training."""

from typing import Any

import jax
import numpy as np
from scipy.special import softmax

from data_prep.settings import UNKNOWN
from tnf_jax.config import Settings
from tnf_jax.devices import Batched, tiles_per_device
from tnf_jax.evaluation.metrics import tile_scores
from tnf_jax.models.tnf import Committee, looks_of
from tnf_jax.training.batches import Examples
from tnf_jax.training.step import network_input

# Recall and specificity are left to calibration, which sets the threshold afterwards.
SELECTION_SCORES = ("balanced_accuracy", "tumour_auc")
LOGGED_SCORES = (*SELECTION_SCORES, "tumour_recall", "specificity")


def _view(committee: Committee, inputs: jax.Array, polymers: jax.Array | None) -> Any:
    features = committee.embed(inputs)
    return committee.classify(features, polymers), looks_of(features)


class Scorer:
    """The logits and looks of examples. It compiles once, whatever the weights."""

    def __init__(self, settings: Settings) -> None:
        self._per_device = tiles_per_device(settings.data.tile_px)
        self._network: Batched | None = None

    def __call__(self, committee: Committee, examples: Examples) -> list[np.ndarray]:
        if self._network is None:
            self._network = Batched(_view, committee, self._per_device)
        self._network.use(committee)
        views = [
            self._network(network_input(batch), batch.get("polymer"))
            for batch in examples.in_order(np.arange(len(examples)), max(self._network.size, 64))
        ]
        return [np.concatenate(parts) for parts in zip(*views, strict=True)]


class Validator:
    """Scores on a fixed sample of the val split, by exact labels where a tumour slide has some."""

    def __init__(self, val: Examples, settings: Settings, classes: int) -> None:
        self._column = "exact_label" if (val.table["exact_label"] > 0).any() else "label"
        val = val.where(val.table[self._column].to_numpy() != UNKNOWN)
        self._val = val.where(
            np.random.default_rng(0).permutation(len(val)) < settings.train.val_patches
        )
        self._classes, self._score = classes, Scorer(settings)

    def __call__(self, committee: Committee) -> dict[str, float]:
        if not len(self._val):
            return {}
        probabilities = softmax(self._score(committee, self._val)[0], axis=1)
        if not np.isfinite(probabilities).all():
            return dict.fromkeys(LOGGED_SCORES, 0.0)
        truth = self._val.table[self._column].to_numpy()
        scores = tile_scores(truth, probabilities.argmax(1), 1 - probabilities[:, 0], self._classes)
        return {name: value for name in LOGGED_SCORES if (value := scores[name]) is not None}


def selection_score(scores: dict[str, float]) -> float:
    """Without validation data all epochs tie, and the last is kept."""
    return sum(scores.get(name, 0.0) for name in SELECTION_SCORES)
