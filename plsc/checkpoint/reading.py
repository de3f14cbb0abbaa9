"""Reading a checkpoint, on any number of ranks or none."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from plsc.checkpoint import folder, migration
from plsc.checkpoint.agreement import on_every_rank
from plsc.checkpoint.files import DamagedCheckpoint, Tensors
from plsc.checkpoint.manifest import MANIFEST, Lineage, Manifest, Part, Shard
from plsc.data import ClassNames, Dataset
from plsc.distributed import job
from plsc.errors import UserError

if TYPE_CHECKING:
    from plsc.backbones.embedder import WeightsEmbedder
    from plsc.device import Device

log = logging.getLogger(__name__)


class Checkpoint:
    """One saved step of a run. Every file is checked against its checksum as it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path)
        self.step = self.manifest.progress.step
        self.architecture = self.manifest.architecture
        self.preprocessing = self.manifest.preprocessing.into(self.architecture)
        self.num_classes = self.manifest.num_classes
        self.settings = self.manifest.settings

    def backbone_weights(self) -> Tensors:
        """Return the backbone's tensors as NumPy arrays, by their keys in its `state_dict()`."""
        return self.manifest.backbone.read(self.path)

    def embedder(self, backbone: str | None = None, here: "Device | None" = None) -> "WeightsEmbedder":
        """The backbone, ready to run.

        A Layer that the checkpoint does not hold must be named, to be imported.
        """
        from plsc.backbones.embedder import WeightsEmbedder

        if not self.manifest.network:
            self.require_named(backbone)
        network = self.manifest.network.checked_bytes(self.path) if self.manifest.network else None
        return WeightsEmbedder(self.architecture, self.backbone_weights(), network, here)

    def require_named(self, backbone: str | None) -> None:
        """Importing a module runs it, so a checkpoint alone is never reason enough."""
        own = self.architecture.backbone
        obstacle = self.manifest.network_obstacle
        if not self.architecture.is_built_in and backbone != own:
            why = f", because it does not hold its network ({obstacle:.300})" if obstacle else ""
            raise UserError(
                f"{self.path} needs the Python code {own}{why}. If you trust it, give --backbone {own}"
            )

    def lineage(self) -> Lineage:
        stored = self.manifest.lineage.read(self.path) if self.manifest.lineage else {}
        return Lineage(**stored) if "names" in stored else migration.lineage(self, stored)

    def was_trained_on(self, dataset: Dataset) -> bool:
        marks = self.manifest.data_marks
        if dataset.num_classes != self.num_classes or dataset.fingerprint != self.manifest.data_fingerprint:
            return False
        return not marks or all(marks.get(kind, mark) == mark for kind, mark in dataset.marks.items())

    def class_names(self) -> ClassNames:
        """The label that each class id had in the training data."""
        file = self.manifest.classes
        if file is None:
            raise UserError(f"checkpoint {self.path} holds only a backbone, and no classes")
        file.checked_bytes(self.path)
        return ClassNames.load(self.path / file.name)

    def centers(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the up-to-date centres of these classes, as float32 `[classes, sub_centers, dim]`."""
        stop = self.num_classes if stop is None else stop
        if not 0 <= start < stop <= self.num_classes:
            raise UserError(f"{self.path} has {self.num_classes} classes, so none from {start} to {stop}")
        centers = np.empty(0, np.float32)
        for first, tables in self.tables(range(start, stop)):
            rows = tables["centers"]
            if first == start:
                centers = np.empty((stop - start, *rows.shape[1:]), np.float32)
            centers[first - start : first - start + len(rows)] = rows
        return centers

    def stretches(self) -> Iterator[range]:
        """The classes of each file of centres."""
        return (range(part.start, part.stop) for shard in self.manifest.shards for part in shard.parts)

    def tables(self, classes: range) -> Iterator[tuple[int, Tensors]]:
        """(first class, float32 centres and their optimizer state, up to date), a file at a time."""
        from plsc.head.store import current_rows

        for shard, parts in self._covering(classes):
            shared = shard.shared.read(self.path)
            for part in parts:
                start = max(part.start, classes.start)
                stop = min(part.stop, classes.stop)
                wanted = slice(start - part.start, stop - part.start)
                stored = {name: rows[wanted] for name, rows in part.file.read(self.path).items()}
                yield start, current_rows(stored, shared)

    def check(self, classes: range) -> Iterator[None]:
        """Check every file that a rank holding `classes` would read, yielding after each."""
        manifest = self.manifest
        files = [manifest.backbone, manifest.state, manifest.classes, manifest.network, manifest.lineage]
        for shard, parts in self._covering(classes):
            files += [shard.shared, *(part.file for part in parts)]
        for file in filter(None, files):
            file.checked_bytes(self.path)
            yield

    def _covering(self, classes: range) -> Iterator[tuple[Shard, list[Part]]]:
        for shard in self.manifest.shards:
            parts = [part for part in shard.parts if part.start < classes.stop and classes.start < part.stop]
            if parts:
                yield shard, parts


def candidates(run: Path) -> list[Path]:
    """The checkpoint `run`, or those of the output folder `run`, newest first."""
    inside = folder.newest_first(run)
    if not inside and ((run / MANIFEST).exists() or folder.step_of(run) is not None):
        # `best` is a link that a live run may move between two reads.
        return [run.resolve() if run.is_symlink() else run]
    return inside


def newest_whole(paths: Sequence[Path], heartbeat: Callable[[], None]) -> tuple[Checkpoint, list[str]]:
    """The first of `paths` that is whole for every rank, and what is wrong with each one before it."""

    def damage(path: Path) -> str | None:
        try:
            checkpoint = Checkpoint(path)
            start = checkpoint.num_classes * job.rank() // job.world_size()
            stop = checkpoint.num_classes * (job.rank() + 1) // job.world_size()
            for _ in checkpoint.check(range(start, stop)):
                heartbeat()
        except DamagedCheckpoint as error:
            return str(error)
        return None

    reports: list[str] = []
    for path in paths:
        found = [report for report in on_every_rank(partial(damage, path), f"read {path}") if report]
        if not found:
            return Checkpoint(path), reports
        reports.append(found[0])
    raise UserError(f"{reports[0]}, and no earlier one is intact: restore it, or start in another --output")


def open_checkpoint(run: str | os.PathLike[str]) -> Checkpoint:
    """Open a checkpoint. Given a run's output folder, open the newest one whose backbone is intact."""
    run = Path(os.path.expanduser(run))
    if not run.is_dir():
        problem = "is a file" if run.exists() else "does not exist"
        raise UserError(f"{run} {problem}: give the folder of a checkpoint, or a run's output folder")
    damaged = []
    for path in candidates(run):
        try:
            checkpoint = Checkpoint(path)
            checkpoint.manifest.backbone.checked_bytes(path)
        except DamagedCheckpoint as damage:
            damaged.append(damage)
            continue
        for skipped in damaged:
            log.warning(f"{skipped}; using {path}")
        return checkpoint
    if damaged:
        raise damaged[0]
    raise UserError(f"{run} holds no checkpoint: it has neither {MANIFEST} nor a step-N folder")
