"""Writing a checkpoint from all ranks: aside, synced, checksummed, and only then published."""

import math
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from plsc.checkpoint import folder
from plsc.checkpoint.agreement import on_every_rank, on_first_rank
from plsc.checkpoint.files import TensorFile, Tensors
from plsc.checkpoint.manifest import Description, Lineage, Manifest, Part, Shard
from plsc.data import ClassNames
from plsc.distributed import job
from plsc.errors import UserError

# Tables are cut into files of this size, which bounds the memory that saving and loading add.
PART_BYTES = 32 * 2**20


class Rows(Protocol):
    """What is saved of a head's `CenterStore`."""

    @property
    def classes(self) -> range: ...
    @property
    def layout(self) -> dict[str, Any]: ...
    def specs(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]: ...
    def read(self, start: int, stop: int) -> Tensors: ...
    def shared(self) -> Tensors: ...


def class_bytes(store: Rows) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in store.specs().values())


def classes_per_part(store: Rows) -> int:
    return max(1, PART_BYTES // class_bytes(store))


def save_checkpoint(
    output: Path,
    description: Description,
    backbone: Mapping[str, np.ndarray],
    *,
    state: Mapping[str, np.ndarray] | None = None,
    class_names: ClassNames | None = None,
    network: bytes | None = None,
    lineage: Lineage | None = None,
    store: Rows | None = None,
    keep_last: int | None = None,
    heartbeat: Callable[[], None] = lambda: None,
) -> Path:
    """Call on every rank, each with its head's `store`. The other arguments count on rank 0 alone."""
    step = description.progress.step
    doing = f"save step {step} in {output} (earlier checkpoints are intact)"

    def stage() -> str:
        name = folder.unpublished_name()
        (output / name).mkdir(parents=True)
        return name

    def publish() -> str:
        manifest = Manifest(
            **dict(description),
            backbone=TensorFile.write(staged, "backbone", backbone),
            state=TensorFile.write(staged, "state", state or {}),
            classes=None if class_names is None else _write_names(staged, class_names),
            network=TensorFile.write_bytes(staged, "network", network, "json") if network else None,
            lineage=TensorFile.write(staged, "lineage", lineage._asdict()) if lineage else None,
            shards=[shard for shard in shards if shard],
        )
        manifest.write(staged)
        return folder.publish(staged, step).name

    staged = output / on_first_rank(stage, doing)
    # Without model_parallel every rank holds the same classes, and the first writes them.
    held = [store.classes.start, store.classes.stop] if store else None
    own = store if job.all_gather_json(held).index(held) == job.rank() else None
    try:
        shards = on_every_rank(lambda: _write_shard(staged, own, heartbeat) if own else None, doing)
        published = output / on_first_rank(publish, doing)
    except UserError:
        if job.rank() == 0:
            shutil.rmtree(staged, ignore_errors=True)
        raise
    on_first_rank(lambda: folder.tidy(output, keep_last), f"delete old checkpoints in {output}")
    return published


def _write_names(staged: Path, class_names: ClassNames) -> TensorFile:
    path = staged / "classes.safetensors"
    class_names.save(path)
    return TensorFile.write_bytes(staged, path.stem, path.read_bytes())


def _write_shard(staged: Path, store: Rows, heartbeat: Callable[[], None]) -> dict[str, Any]:
    classes = store.classes
    length = classes_per_part(store)
    parts = []
    for start in classes[::length]:
        stop = min(start + length, classes.stop)
        file = TensorFile.write(staged, f"centers-{start:010d}", store.read(start, stop))
        parts.append(Part(start=start, stop=stop, file=file))
        heartbeat()
    shared = TensorFile.write(staged, f"shared-{job.rank():04d}", store.shared())
    shard = Shard(start=classes.start, stop=classes.stop, layout=store.layout, shared=shared, parts=parts)
    return shard.model_dump(mode="json")
