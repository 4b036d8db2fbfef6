"""From parsed flags to a stage of the pipeline."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from data_prep.errors import InputError
from tnf_jax.config_files import load_settings, make_settings
from tnf_jax.memory import MAX_TILE_PX_FOR_REUSE, reuse_freed_memory
from tnf_jax.workdir import Run, is_trained, remembered

DEFAULT_CONFIG = "recommended"
# Small enough for a laptop. The command line's own settings come on top.
DEMO_SETTINGS = {
    "data.tile_px": "64",
    "data.mpp": "2.0",
    "model.weights": "random",
    "polymer.pretrain_tiles": "256",
    "polymer.pretrain_steps": "30",
    "train.epochs": "4",
    "train.draws_per_slide": "64",
    "train.batch_size": "16",
    "train.val_patches": "128",
    "predict.views": "1",
}


def run_command(flags: Namespace) -> None:
    if flags.command in ("predict", "export"):
        for name in ("model", "out"):
            if getattr(flags, name) is None:
                raise InputError(f"`{flags.command}` needs --{name}. See --help.")
        make_settings(flags.overrides)
    if flags.command == "predict":
        from tnf_jax.inference.predict import predict

        reuse_freed_memory()
        inputs = [*map(Path, flags.slides), *filter(None, [flags.manifest])]
        predict(flags.model, inputs, flags.out, flags.mpp, flags.overrides)
    elif flags.command == "export":
        from tnf_jax.inference.export import export

        export(flags.model, flags.out, flags.overrides)
    elif flags.command == "compare":
        from tnf_jax.evaluation.compare import compare

        configs = (flags.configs or flags.config or "").split(",")
        seeds = 1 if flags.seeds is None else flags.seeds
        compare(_run(flags), configs, seeds, flags.folds or 0, flags.sweep or [])
    else:
        run = _run(flags)
        from tnf_jax import pipeline

        getattr(pipeline, "run_all" if flags.command == "all" else flags.command)(run)


def _run(flags: Namespace) -> Run:
    earlier = remembered(flags.workdir) if flags.workdir else {}
    manifest: Any = flags.manifest or (Path(earlier["manifest"]) if earlier else None)
    if flags.model and not (flags.manifest and flags.workdir):
        raise InputError("--model needs --manifest, and a --workdir for the results.")
    if flags.model and is_trained(flags.workdir):
        raise InputError(
            f"{flags.workdir} holds a training run, whose results these would replace. "
            "With --model, give a --workdir of its own."
        )
    if earlier and manifest.resolve() != Path(earlier["manifest"]).resolve():
        earlier = {}  # another cohort does not inherit settings, least of all the demo's
    config = flags.config or DEFAULT_CONFIG
    name = "compare" if flags.command == "compare" else Path(config).stem
    workdir = flags.workdir or Path("runs") / (name if manifest else f"demo-{name}")
    demo = workdir / "demo" / "manifest.csv"
    is_demo = not manifest or (not flags.manifest and manifest == demo.absolute())
    overrides = (DEMO_SETTINGS if is_demo else {}) | flags.overrides

    if earlier and not flags.config:
        overrides = flags.overrides
        settings = make_settings(earlier["settings"] | overrides)
    else:
        settings = load_settings(config, overrides)
    if settings.data.tile_px <= MAX_TILE_PX_FOR_REUSE:
        reuse_freed_memory()
    if is_demo:
        print(f"No manifest given, so this is the demo, on generated slides in {demo.parent}.")
        from data_prep.demo import write_demo_cohort

        manifest = write_demo_cohort(demo.parent)
    data_dir = flags.data_dir or Path(earlier.get("data_dir") or workdir / "data")
    by = tuple(column.strip().lower() for column in (flags.by or "").split(",") if column.strip())
    return Run(settings, manifest, workdir, data_dir, by, flags.model, overrides)
