"""Putting a checkpoint back into the scope, each rank reading only its own classes."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from plsc import scope
from plsc.checkpoint.files import Tensors
from plsc.checkpoint.reading import Checkpoint
from plsc.checkpoint.saving import classes_per_part
from plsc.errors import UserError
from plsc.head.store import CenterStore

Heartbeat = Callable[[], None]


class Source(Protocol):
    """A checkpoint, or another trainer's files."""

    path: Path

    def stretches(self) -> Iterator[range]: ...
    def centers(self, start: int, stop: int) -> np.ndarray: ...


def restore_tensors(checkpoint: Source, saved: Tensors, variables: Mapping[str, str]) -> None:
    """Write `saved` to the scope variables that its keys stand for. The two must match one to one."""
    for keys, problem in (
        (variables.keys() - saved.keys(), "lacks the tensor"),
        (saved.keys() - variables.keys(), "has a tensor that this model lacks,"),
    ):
        if keys:
            more = f" (and {len(keys) - 1} more)" if len(keys) > 1 else ""
            raise UserError(f"checkpoint {checkpoint.path} {problem} {min(keys)}{more}")
    for key, name in variables.items():
        live = scope.outline(name)
        if saved[key].shape != live.shape:
            raise UserError(
                f"checkpoint {checkpoint.path} has {key} of shape {list(saved[key].shape)}, "
                f"where this model's is {list(live.shape)}"
            )
        scope.write(name, saved[key].astype(live.dtype, copy=False))


def restore_centers(checkpoint: Checkpoint, store: CenterStore, heartbeat: Heartbeat) -> None:
    """If the layout is the same, restore the rows as they were stored. Otherwise bring them up to date."""
    classes = store.classes
    for shard in checkpoint.manifest.shards:
        if range(shard.start, shard.stop) == classes and shard.layout == store.layout:
            store.restore_shared(shard.shared.read(checkpoint.path))
            for part in shard.parts:
                store.restore(part.start, part.file.read(checkpoint.path))
                heartbeat()
            return
    for start, tables in checkpoint.tables(classes):
        store.assign(start, tables)
        heartbeat()


def inherit_centers(
    checkpoint: Source, old_ids: np.ndarray, store: CenterStore, heartbeat: Heartbeat
) -> None:
    """Give each class the centre of its `old_ids` entry in the checkpoint; -1 keeps its initial value."""
    first = store.classes.start
    held = np.flatnonzero(old_ids[first : store.classes.stop] >= 0) + first
    new = held[np.argsort(old_ids[held])]
    old = old_ids[new]
    length = classes_per_part(store)
    for part in checkpoint.stretches():
        wanted = slice(*np.searchsorted(old, [part.start, part.stop]))
        if wanted.start == wanted.stop:
            continue
        ids = new[wanted]
        centers = checkpoint.centers(part.start, part.stop)[old[wanted] - part.start]
        # The store takes ranges, so each stretch of the table that these classes fall in is written whole.
        for stretch in np.unique(ids // length):
            inside = ids // length == stretch
            start = int(ids[inside].min())
            stop = int(ids[inside].max()) + 1
            rows = store.current(start, stop)["centers"]
            rows[ids[inside] - start] = centers[inside]
            store.assign(start, {"centers": rows})
            heartbeat()
