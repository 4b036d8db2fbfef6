"""Score a run's audit against a mosaic cohort's truth, and optionally cleanlab beside it.

    python benchmarks/audit.py COHORT WORKDIR [--cleanlab]

cleanlab gets what it asks for: out-of-fold probabilities of a cross-entropy model.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

import tnf_jax
from tnf_jax import pipeline
from tnf_jax.config import PredictSettings
from tnf_jax.config_files import load_settings
from tnf_jax.memory import reuse_freed_memory
from tnf_jax.training.screening import patient_folds
from tnf_jax.workdir import Run, remembered

FOLDS = 3
TILE = ["slide_id", "x", "y"]


def out_of_fold(cohort: Path, workdir: Path) -> pd.DataFrame:
    geometry = {key: remembered(workdir)["settings"][key] for key in ("data.tile_px", "data.mpp")}
    settings = replace(load_settings("ce", geometry), predict=PredictSettings(calibrate=False))
    rows = pd.read_csv(cohort / "manifest.csv").query("split == 'train'")
    rows = rows[["slide", "grade", "annotation", "patient", "split"]]
    for column in ("slide", "annotation"):
        rows[column] = f"{cohort.absolute()}/" + rows[column]
    folds, tables = patient_folds(rows.assign(label=rows["grade"]), FOLDS), []
    for fold in range(FOLDS):
        folder = workdir / "cleanlab" / str(fold)
        folder.mkdir(parents=True, exist_ok=True)
        rows[folds != fold].to_csv(folder / "manifest.csv", index=False)
        pipeline.train(Run(settings, folder / "manifest.csv", folder, folder.with_name("data")))
        model = tnf_jax.load_model(folder / "model")
        for result in map(model.predict_slide, rows["slide"][folds == fold]):
            tables.append(result.findings.tiles.assign(slide_id=result.slide_id))
    return pd.concat(tables)


def report(name: str, tiles: pd.DataFrame, suspicion: np.ndarray, suggested: np.ndarray) -> None:
    wrong, left = tiles["true"] != tiles["annotated"], tiles["true"] != suggested
    print(
        f"{name}: average precision {average_precision_score(wrong, suspicion):.3f}; "
        f"{wrong.sum()} wrong tiles became {left.sum()} ({left.sum() / wrong.sum():.1%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--cleanlab", action="store_true")
    flags = parser.parse_args()
    reuse_freed_memory()
    truth = pd.read_csv(flags.cohort / "truth.csv").query("split == 'train'")
    audit = pd.read_csv(flags.workdir / "audit" / "tiles.csv").drop(columns="annotated")
    tiles = truth.merge(audit, on=TILE, how="left")
    report("audit", tiles, tiles["suspicion"], tiles["suggested"])
    if flags.cleanlab:
        from cleanlab.filter import find_label_issues
        from cleanlab.rank import get_label_quality_scores

        tiles = truth.merge(out_of_fold(flags.cohort, flags.workdir), on=TILE, how="left")
        labels, probabilities = tiles["annotated"].to_numpy(), tiles.filter(regex=r"^p\d").values
        flagged = find_label_issues(labels, probabilities, n_jobs=1)
        suggested = np.where(flagged, probabilities.argmax(axis=1), labels)
        for method in ("self_confidence", "normalized_margin"):
            quality = get_label_quality_scores(labels, probabilities, method=method)
            report(f"cleanlab, {method}", tiles, -quality, suggested)


if __name__ == "__main__":
    main()
