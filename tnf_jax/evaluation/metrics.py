"""Scores of tiles, with intervals that resample patients.

Specificity is the recall of grade 0, sensitivity the share of tumour tiles given their exact grade,
and tumour recall the share given any tumour grade.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

RESAMPLES = 1000
AUC_BINS = 256  # for intervals only; the AUC itself is exact

Scores = dict[str, Any]


def ratio(part: Any, whole: Any) -> np.ndarray:
    """NaN where undefined."""
    return np.divide(part, np.where(whole == 0, np.nan, whole))


def plain(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None


def counts(shape: tuple[int, ...], *indices: np.ndarray) -> np.ndarray:
    flat = np.ravel_multi_index(indices, shape)
    return np.bincount(flat, minlength=int(np.prod(shape))).reshape(shape)


def confusion_scores(confusion: np.ndarray) -> dict[str, np.ndarray]:
    """`confusion` is [..., true grade, predicted grade]."""
    right = np.diagonal(confusion, axis1=-2, axis2=-1)
    true, predicted = confusion.sum(-1), confusion.sum(-2)
    total, tumour = true.sum(-1), true[..., 1:].sum(-1)
    grades = np.arange(confusion.shape[-1])
    penalty = (grades[:, None] - grades) ** 2
    by_chance = ratio(np.einsum("...i,ij,...j->...", true, penalty, predicted), total)
    return {
        "accuracy": ratio(right.sum(-1), total),
        "balanced_accuracy": ratio(np.nansum(ratio(right, true), -1), (true > 0).sum(-1)),
        "sensitivity": ratio(right[..., 1:].sum(-1), tumour),
        "specificity": ratio(right[..., 0], true[..., 0]),
        "tumour_recall": ratio(confusion[..., 1:, 1:].sum((-2, -1)), tumour),
        "quadratic_kappa": 1 - ratio((confusion * penalty).sum((-2, -1)), by_chance),
    }


def _auc(histogram: np.ndarray) -> np.ndarray:
    """`histogram` is [..., benign or tumour, score in rising order]. Ties count half."""
    benign, tumour = histogram[..., 0, :].astype(float), histogram[..., 1, :]
    wins = (tumour * (benign.cumsum(-1) - benign / 2)).sum(-1)
    return ratio(wins, benign.sum(-1) * tumour.sum(-1))


def _ranks(scores: np.ndarray) -> np.ndarray:
    return np.unique(scores, return_inverse=True)[1]


def tile_scores(
    truth: np.ndarray, predicted: np.ndarray, tumour_score: np.ndarray, classes: int
) -> Scores:
    ranks = _ranks(tumour_score)
    scores = confusion_scores(counts((classes, classes), truth, predicted))
    scores["tumour_auc"] = _auc(counts((2, ranks.max() + 1), truth > 0, ranks))
    return {name: plain(value) for name, value in scores.items()}


def intervals(per_patient: np.ndarray, score: Callable[[np.ndarray], Scores]) -> Scores:
    """95% intervals of scores of counts [patients, ...] that add up over patients."""
    patients = len(per_patient)
    draws = np.random.default_rng(0).multinomial(patients, [1 / patients] * patients, RESAMPLES)
    resampled = score(np.tensordot(draws.astype(float), per_patient, 1))
    return {
        name: np.nanquantile(values, [0.025, 0.975]).tolist()
        if patients > 1 and np.isfinite(values).any()
        else None
        for name, values in resampled.items()
    }


def scores_with_intervals(
    truth: np.ndarray,
    predicted: np.ndarray,
    tumour_score: np.ndarray,
    patient: np.ndarray,
    classes: int,
) -> Scores:
    """`patient` numbers the patients from 0 with no gaps."""
    patients = int(patient.max()) + 1
    confusions = counts((patients, classes, classes), patient, truth, predicted)
    sample = tumour_score[:: len(truth) // 100_000 + 1]
    edges = np.quantile(sample, np.linspace(0, 1, AUC_BINS - 1))
    bins = np.searchsorted(edges, tumour_score)
    histograms = counts((patients, 2, AUC_BINS), patient, truth > 0, bins)
    return tile_scores(truth, predicted, tumour_score, classes) | {
        "patients": patients,
        "confusion": confusions.sum(axis=0).tolist(),
        "intervals": intervals(confusions, confusion_scores)
        | intervals(histograms, lambda histogram: {"tumour_auc": _auc(histogram)}),
    }
