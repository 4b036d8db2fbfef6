"""Asynchronous checkpoints of a run, as flat named arrays."""

from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint.experimental.v1 as ocp

from data_prep.errors import InputError
from data_prep.progress import say

KEPT = 2  # so that a damaged last one costs little


def _named(tree: Any) -> dict[str, Any]:
    """Names that outlive Flax's and Optax's own classes."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="-").removesuffix("-value"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._store = ocp.training.Checkpointer(
            folder.absolute(),
            preservation_policy=ocp.training.preservation_policies.LatestN(KEPT),
            cleanup_tmp_directories=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.close()  # waits for the save in flight

    def save(self, step: int, tree: Any, notes: dict[str, Any]) -> None:
        self._store.save_async(
            step, _named(tree), force=True, overwrite=True, custom_metadata=notes
        )

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]] | None:
        """The newest checkpoint that can be read, placed as `like` is, with its notes."""
        steps = sorted((checkpoint.step for checkpoint in self._store.checkpoints), reverse=True)
        wanted = _named(like)
        for step in steps:
            try:
                found = self._store.load(step, wanted)
                notes: Any = self._store.metadata(step).custom_metadata
                leaves = [found[name] for name in wanted]
                return jax.tree.unflatten(jax.tree.structure(like), leaves), dict(notes)
            except Exception as error:  # Orbax wraps each storage error in a plain Exception
                say(f"Checkpoint {self._folder / str(step)} is damaged ({type(error).__name__}).")
        if steps:
            raise InputError(
                f"No checkpoint in {self._folder} can be read. Delete that folder to start again."
            )
        return None
