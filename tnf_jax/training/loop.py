"""The training loop: steps, logs, validation and checkpoints, resumed from wherever it stopped."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from tensorboardX import SummaryWriter

from data_prep.errors import InputError
from data_prep.progress import progress, say
from tnf_jax.config import Settings
from tnf_jax.devices import data_mesh, replicated
from tnf_jax.errors import Diverged, Preempted
from tnf_jax.models.kernels import on_cpu
from tnf_jax.models.resnet import ResNet
from tnf_jax.models.tnf import Committee, Sizes
from tnf_jax.training.batches import Examples, training_batches
from tnf_jax.training.checkpoints import Checkpoints
from tnf_jax.training.step import Learner
from tnf_jax.training.validation import Validator, selection_score

LOG_STEPS = 22


@dataclass(frozen=True)
class Fitted:
    committee: Committee
    log: dict[str, Any]  # "train" and "val" curves, and the "kept_epoch"


def steps_per_epoch(examples: Examples, settings: Settings) -> int:
    draws = examples.table["slide_id"].nunique() * settings.train.draws_per_slide
    return -(-draws // settings.train.batch_size)


def check_batch_size(settings: Settings) -> None:
    if settings.train.batch_size % jax.device_count():
        raise InputError(
            f"The setting train.batch_size must be a multiple of the {jax.device_count()} devices."
        )


def fit(
    settings: Settings,
    sizes: Sizes,
    backbone: ResNet | None,
    train: Examples,
    val: Examples,
    folder: Path,
) -> Fitted:
    graph, *weights = nnx.split(Committee(settings, sizes, backbone), nnx.Param, ...)
    per_epoch, options = steps_per_epoch(train, settings), settings.train
    learner = Learner(settings, graph, sizes.classes, len(train), per_epoch)
    mesh = data_mesh(jax.devices())
    everywhere = replicated(mesh)
    state = jax.jit(learner.start, out_shardings=everywhere)(tuple(weights))
    update = jax.jit(learner.step, donate_argnums=0, out_shardings=everywhere)
    snapshot = jax.jit(lambda state: jax.tree.map(jax.numpy.copy, learner.result(state)))
    best = snapshot(state)
    validate = Validator(val, settings, sizes.classes)
    log: dict[str, Any] = {"train": [], "val": [], "kept_epoch": 0}

    with Checkpoints(folder / "checkpoints") as checkpoints:
        if restored := checkpoints.restore((state, best)):
            (state, best), log = restored
        first = int(state.step)
        if 0 < first < learner.steps:
            say(f"Resuming from step {first} of {learner.steps}.")
        steps = range(first, learner.steps)
        batches = training_batches(train, steps, per_epoch, options.batch_size, settings.seed, mesh)
        pending = []
        with (
            _tensorboard(folder / "logs", first) as record,
            _stop_requests() as stop_requested,
            progress("Training", learner.steps, first) as advance,
        ):
            for done, batch in enumerate(batches, first + 1):
                with jax.set_mesh(mesh):
                    state, metrics = update(state, batch)
                if on_cpu():  # a queued step would hold its scratch memory while it waits
                    jax.block_until_ready(state)
                pending.append(metrics)
                advance()
                epoch, into_epoch = divmod(done, per_epoch)
                stopping = stop_requested()
                saving = stopping or into_epoch == 0 or done % options.checkpoint_steps == 0
                if saving or into_epoch % LOG_STEPS == 0:
                    log["train"].append(record("train", done, _mean_metrics(pending, done)))
                    pending = []
                if into_epoch == 0:
                    candidate = snapshot(state)
                    scores = validate(nnx.merge(graph, *_on_host(candidate)))
                    log["val"].append(record("val", done, scores))
                    if scores:
                        listed = ", ".join(f"{name} {value:.3f}" for name, value in scores.items())
                        say(f"Epoch {epoch}/{options.epochs}: {listed}")
                    merits = [selection_score(entry) for entry in log["val"]]
                    if options.keep == "last" or merits[-1] == max(merits):
                        best, log["kept_epoch"] = candidate, epoch
                if saving:
                    checkpoints.save(done, (state, best), deepcopy(log))
                if stopping and done < learner.steps:
                    raise Preempted(f"Stopped and saved at step {done}. The same command resumes.")
    return Fitted(nnx.merge(graph, *_on_host(best)), log)


def _on_host(tree: Any) -> Any:
    return jax.tree.map(np.asarray, tree)


def _mean_metrics(pending: list[dict[str, jax.Array]], step: int) -> dict[str, float]:
    fetched = jax.device_get(pending)
    means = {name: float(np.mean([each[name] for each in fetched])) for name in fetched[0]}
    if not np.isfinite(means["loss"]):
        raise Diverged(
            f"The loss stopped being finite before step {step}. The last checkpoint is intact. "
            "Train in a new workdir with a lower train.learning_rate."
        )
    return means


@contextmanager
def _tensorboard(folder: Path, first_step: int) -> Iterator[Callable[..., dict[str, float]]]:
    with SummaryWriter(str(folder), purge_step=first_step + 1) as writer:

        def record(group: str, step: int, values: dict[str, float]) -> dict[str, float]:
            for name, value in values.items():
                writer.add_scalar(f"{group}/{name}", value, step)
            return values | {"step": step}

        yield record


@contextmanager
def _stop_requests() -> Iterator[Callable[[], bool]]:
    """Whether SIGTERM has come. Only the main thread can listen for it."""
    requested = threading.Event()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda *_: requested.set())
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield requested.is_set
