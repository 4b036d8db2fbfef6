"""The diagnosis paper's screening: drop what a preliminary model disagrees with."""

import numpy as np
import pandas as pd

from data_prep.files import digest
from tnf_jax.config import ScreenSettings

MIN_KEPT_SHARE = 0.1  # of each class, so that screening never empties one


def patient_folds(table: pd.DataFrame, folds: int) -> np.ndarray:
    """Each row's fold. Patients are dealt out in order of grade, so the folds are alike."""
    grades = table.groupby("patient")["label"].max()
    dealt = sorted(grades.index, key=lambda patient: (grades[patient], digest(patient)))
    return table["patient"].map({name: turn % folds for turn, name in enumerate(dealt)}).to_numpy()


def screen(table: pd.DataFrame, probabilities: np.ndarray, settings: ScreenSettings) -> np.ndarray:
    """Which rows to keep."""
    labels = table["label"].to_numpy()
    merit = probabilities[np.arange(len(labels)), labels]
    if settings.by == "slide":
        right = pd.Series(probabilities.argmax(axis=1) == labels)
        merit = right.groupby(table["slide_id"].to_numpy()).transform("mean").to_numpy()
    kept = merit >= settings.threshold
    for label in np.unique(labels):
        members = labels == label
        kept |= members & (merit >= np.quantile(merit[members], 1 - MIN_KEPT_SHARE))
    return kept
