"""What the checkpoints of earlier releases did not record, in today's terms."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from plsc.checkpoint.files import Tensors
from plsc.checkpoint.manifest import FORMAT_VERSION, Lineage
from plsc.data import hashing, hints
from plsc.data.dataset import StoredDataset
from plsc.data.formats.folders import ANY_DEPTH
from plsc.data.formats.generated import GENERATED
from plsc.data.holdout import MOST_CLASSES

if TYPE_CHECKING:
    from plsc.checkpoint.reading import Checkpoint

# The inputs that were assumed for a teacher which did not state its own.
TEACHERS_INPUTS: list[dict[str, Any]] = [
    {"preprocessing": name, "resize_filter": "area", "resize_mode": "stretch"}
    for name in ("insightface", "adaface")
]
_RULES_OF_FORMAT_2 = {
    "class_depth": ANY_DEPTH,
    "split_column": hints.NO_COLUMN,
    "camera_column": hints.NO_COLUMN,
    "literal_labels": True,
}


def readings(checkpoint: "Checkpoint") -> Iterator[tuple[dict[str, Any], bool]]:
    """The settings with which its run may have read its data, each with `Hints.asks`.

    Earlier releases inferred these. Nothing here decides: `Checkpoint.was_trained_on` does.
    """
    yield {}, True
    saved = {name: checkpoint.settings[name] for name in hints.SETTINGS if checkpoint.settings.get(name)}
    if saved:
        yield saved, True
    if checkpoint.manifest.began_in < FORMAT_VERSION:
        rules = rules_of(checkpoint) | saved
        yield rules, False
        yield {"layout": "folders", **rules}, False  # with an archive beside them
        yield {"split_column": hints.NO_COLUMN, **rules}, False  # of shards, whose splits were not read


def rules_of(checkpoint: "Checkpoint") -> dict[str, Any]:
    """The settings that read data as the first release of its run always did."""
    return _RULES_OF_FORMAT_2 if checkpoint.manifest.began_in <= 2 else {}


def held_out(dataset: StoredDataset, share: float, seed: int) -> np.ndarray:
    """The classes that a run of format 1 or 2 held out."""
    able = np.flatnonzero(np.diff(dataset.class_ends, prepend=0) > 1)
    classes = len(dataset.class_ends)
    wanted = max(round(share * classes), 2)
    count = min(wanted, MOST_CLASSES, len(able), classes - 2)
    drawn = hashing.shuffled(hashing.stream("holdout", seed), np.arange(count), max(len(able), 1))
    return np.sort(dataset.class_ids[able[drawn]])


def lineage(checkpoint: "Checkpoint", stored: Tensors) -> Lineage:
    """Format 3 left out the run's own names. Formats 1 and 2 have no lineage, nor have converted weights."""
    held = stored.get("held_out", np.empty(0, np.int64))
    names = stored.get("earlier_names", np.empty(0, np.uint32))
    numbers = np.empty(0, np.uint32)
    if checkpoint.settings and not checkpoint.manifest.data_fingerprint.startswith(GENERATED):
        own = checkpoint.class_names()
        trained = np.delete(np.arange(checkpoint.num_classes), held)
        hashes = own.hashes(trained)
        are_positions = own.are_positions(trained)
        names = np.union1d(names, hashes[~are_positions])
        numbers = hashes[are_positions]
    return Lineage(held, names, numbers, stored.get("checksums", np.empty((0, 2), np.int64)))
