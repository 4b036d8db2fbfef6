"""`prepare`: manifest → surveyed cohort → autoencoder → shards. Only what is missing is done."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from data_prep.cohort import Cohort, Member, assign_splits, survey_cohort
from data_prep.dataset import Split, publish
from data_prep.errors import InputError
from data_prep.files import digest
from data_prep.manifest import Case
from data_prep.progress import each_slide, say
from data_prep.sampling import uniform_sample
from data_prep.shards import PolymerSource, ShardWriter
from data_prep.tiles import TileReader
from data_prep.workers import Workers
from tnf_jax.config import Settings

if TYPE_CHECKING:
    from tnf_jax.context.autoencoder import Encoder

AUTOENCODER_VERSION = 1
# The autoencoder is fully convolutional, so it can learn from a part of each tile.
PRETRAIN_PX = 128
SLIDES_AT_ONCE = 4


@dataclass(frozen=True)
class Prepared:
    cohort: Cohort
    splits: dict[str, Split]
    encoder_file: Path | None
    folder: Path


def survey(cases: Sequence[Case], settings: Settings, folder: Path, workers: Workers) -> Cohort:
    cohort = survey_cohort(cases, settings.data, settings.outlines, folder / "cache", workers)
    assign_splits(cohort, settings.data, folder / "splits")
    return cohort


def describe_failures(cohort: Cohort) -> str:
    return "\n".join(f"  {name}: {problem}" for name, problem in cohort.failures.items())


def require_trainable(cohort: Cohort, settings: Settings) -> None:
    if cohort.failures and not settings.read.skip_bad_slides:
        raise InputError(
            f"These slides cannot be used:\n{describe_failures(cohort)}\n"
            "Mend them, or go on without them with --config.read.skip_bad_slides=true."
        )
    training = [member.annotated for member in cohort.part("train")]
    has_tumour = any((labels > 0).any() for labels in training)
    if not (has_tumour and any((labels == 0).any() for labels in training)):
        raise InputError(
            f"The train split has no {'benign' if has_tumour else 'tumour'} tiles. "
            "Check the manifest's grade, annotation and split columns."
        )


def prepare(cohort: Cohort, settings: Settings, folder: Path, workers: Workers) -> Prepared:
    require_trainable(cohort, settings)
    encoder_file = polymers = None
    if settings.uses_polymers:
        encoder_file = _pretrained_encoder(cohort, settings, folder / "cache", workers)
        encode = _lazy_encoder(encoder_file, settings.data.tile_px)
        polymers = PolymerSource(settings.polymer.size, encoder_file.stem, encode)
    writer = ShardWriter(settings.data, cohort.stain_target, polymers, folder / "cache" / "shards")
    missing = [
        member for member in cohort.members if member.has_labels and not writer.is_written(member)
    ]
    _for_each("Writing shards", lambda member: writer.write(member, workers), missing, cohort)
    require_trainable(cohort, settings)
    splits = publish(cohort, writer, folder)
    for split in splits.values():
        for name, count in split.lost_tiles.items():
            say(f"{name}: left out {count} unreadable tiles.")
    sizes = ", ".join(f"{len(split.table):,} {name}" for name, split in splits.items())
    say(f"Patches in {folder}: {sizes}.")
    return Prepared(cohort, splits, encoder_file, folder)


def _for_each(title: str, work: Callable, members: list[Member], cohort: Cohort) -> list:
    """The results of the slides that worked. The rest leave the cohort as failures."""
    outcomes = each_slide(title, work, members, SLIDES_AT_ONCE)
    cohort.drop(
        {
            member.case.slide_id: str(outcome)
            for member, outcome in zip(members, outcomes, strict=True)
            if isinstance(outcome, InputError)
        }
    )
    return [outcome for outcome in outcomes if not isinstance(outcome, InputError)]


def _pretrained_encoder(cohort: Cohort, settings: Settings, cache: Path, workers: Workers) -> Path:
    """Fitted on training slides, whatever their outlines, so an edited outline leaves it be."""
    members = sorted(cohort.part("train"), key=lambda member: member.case.slide_id)
    polymer, target = settings.polymer, cohort.stain_target
    key = digest(
        AUTOENCODER_VERSION,
        [member.survey.key for member in members],
        (settings.data.stain, polymer.pretrain_tiles, polymer.pretrain_steps),
    )
    file = cache / "encoders" / f"{key}.safetensors"
    if file.exists():
        return file

    from tnf_jax.context.autoencoder import pretrain
    from tnf_jax.models.weights import save_weights

    def sample(member: Member) -> np.ndarray:
        cells, count = member.survey.cells, -(-polymer.pretrain_tiles // len(members))
        reader = TileReader.of(member.survey, settings.data, target)
        chosen = cells[uniform_sample(len(cells), count, seed=0)]
        return workers.call(TileReader.crops, reader, chosen, PRETRAIN_PX)

    samples = _for_each("Sampling tiles", sample, members, cohort)
    require_trainable(cohort, settings)
    encoder, errors = pretrain(np.concatenate(samples), polymer.pretrain_steps)
    say(f"Reconstruction error fell from {errors[0]:.3f} to {errors[-1]:.3f}.")
    save_weights(encoder, file)
    return file


def load_encoder(file: Path) -> "Encoder":
    from tnf_jax.context.autoencoder import Encoder
    from tnf_jax.models.weights import load_weights

    encoder = Encoder(np.random.default_rng(0))
    load_weights(encoder, file)
    return encoder


def _lazy_encoder(file: Path, tile_px: int) -> Callable[[np.ndarray], np.ndarray]:
    """JAX is imported only once there is a tile to encode."""
    lock = Lock()

    @cache
    def network() -> Callable[[np.ndarray], np.ndarray]:
        from tnf_jax.devices import Batched, tiles_per_device

        encoder = load_encoder(file)
        return Batched(type(encoder).codes, encoder, tiles_per_device(tile_px))

    def encode(tiles: np.ndarray) -> np.ndarray:
        with lock:
            return network()(tiles)

    return encode
