"""Training images that probably have the wrong label, by the rule of Sub-center ArcFace.

With several centres for a class, its clean images gather at one of them, the dominant one, and the rest
draw the images that do not belong.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from plsc.checkpoint import Checkpoint, migration
from plsc.data import Dataset, ImageSource, holdout
from plsc.data.dataset import StoredDataset
from plsc.errors import UserError
from plsc.evaluation.embedding import Embedded, ForgivingImages, embed_share, gather_rows, unit_rows
from plsc.evaluation.protocol import Embedder, Options
from plsc.evaluation.spreadsheet import is_written_table, write_table

_COLUMNS = ("image", "class", "reason", "angle", "nearest_sub_center", "dominant_sub_center")
_CLASSES_AT_ONCE = 8192


@dataclass(frozen=True)
class Suspect:
    index: int
    reason: str
    angle: float | None = None
    """In degrees, to the dominant sub-centre. This and the rest are None for an unreadable image."""
    nearest: int | None = None
    dominant: int | None = None


def find_suspects(
    checkpoint: Checkpoint, dataset: StoredDataset, embedder: Embedder, options: Options, max_angle: float
) -> tuple[Iterator[Suspect], int]:
    """Unreadable images, then the suspects from the farthest to the nearest. Call it on every rank.

    Also returns the number of unchecked images: their classes were held out, so have no trained centre.
    """
    class_ids = _checkpoint_class_ids(checkpoint, dataset)
    images = ForgivingImages(options.seen(dataset.images, embedder))
    options = replace(options, landmarks=None)
    cosines = _own_class_cosines(checkpoint, class_ids, images, embedder, options)
    unreadable = images.problems()
    unchecked = np.isin(class_ids, _held_out(checkpoint, dataset))
    readable = ~unchecked
    readable[list(unreadable)] = False

    nearest = cosines.argmax(axis=1)
    votes = np.zeros((checkpoint.num_classes, cosines.shape[1]), np.int32)
    np.add.at(votes, (class_ids[readable], nearest[readable]), 1)
    dominant = votes.argmax(axis=1)[class_ids]
    angles = np.degrees(np.arccos(cosines[np.arange(len(cosines)), dominant].clip(-1, 1)))
    suspects = np.flatnonzero(readable & ((nearest != dominant) | (angles > max_angle)))

    def listed() -> Iterator[Suspect]:
        for index, why in unreadable.items():
            yield Suspect(index, f"unreadable: {why}")
        for i in suspects[np.argsort(-angles[suspects], kind="stable")].tolist():
            reason = "far from dominant sub-centre" if angles[i] > max_angle else "nearer another sub-centre"
            yield Suspect(i, reason, round(float(angles[i]), 2), int(nearest[i]), int(dominant[i]))

    return listed(), int(unchecked.sum())


def is_report(file: Path) -> bool:
    return is_written_table(file, _COLUMNS)


def write_report(suspects: Iterator[Suspect], dataset: Dataset, file: Path) -> int:
    """Write a CSV file and return its number of images."""

    def row(suspect: Suspect) -> Sequence[object]:
        name = dataset.class_names[int(dataset.labels_of(np.array([suspect.index]))[0])]
        return (
            dataset.describe(suspect.index),
            name,
            suspect.reason,
            suspect.angle,
            suspect.nearest,
            suspect.dominant,
        )

    return write_table(file, _COLUMNS, map(row, suspects))


def _checkpoint_class_ids(checkpoint: Checkpoint, dataset: Dataset) -> np.ndarray:
    labels = dataset.labels
    class_ids = dataset.class_names.positions_in(checkpoint.class_names())[labels]
    if (class_ids < 0).any():
        index = np.argmax(class_ids < 0)
        raise UserError(
            f"{dataset.describe(int(index))}: {checkpoint.path} was not trained on its class "
            f"{dataset.class_names[int(labels[index])]!r}; give the training set as data_dir, and any "
            "merge_classes that training had"
        )
    return class_ids


def _held_out(checkpoint: Checkpoint, dataset: StoredDataset) -> np.ndarray:
    share = checkpoint.settings.get("holdout_share")
    if checkpoint.manifest.lineage or not share:
        return checkpoint.lineage().held_out
    ids = migration.held_out(dataset, share, checkpoint.settings["seed"])
    if holdout.hold_out(dataset, ids).fingerprint != checkpoint.manifest.data_fingerprint:
        raise UserError(
            f"{checkpoint.path} held some classes out, and only its whole training set shows which"
        )
    return ids


def _own_class_cosines(
    checkpoint: Checkpoint, class_ids: np.ndarray, images: ImageSource, embedder: Embedder, options: Options
) -> np.ndarray:
    """[images, sub-centres]. Images come in class order, so one block of centres is held at a time."""

    @lru_cache(1)
    def unit_centers(block: int) -> np.ndarray:
        start = block * _CLASSES_AT_ONCE
        centers = checkpoint.centers(start, min(start + _CLASSES_AT_ONCE, checkpoint.num_classes))
        return unit_rows(centers.reshape(-1, centers.shape[-1])).reshape(centers.shape)

    cosines = [np.empty((0, unit_centers(0).shape[1]), np.float32)]

    def compare(batch: Embedded) -> None:
        places = (divmod(class_id, _CLASSES_AT_ONCE) for class_id in class_ids[batch.indices].tolist())
        centers = np.stack([unit_centers(block)[row] for block, row in places])
        cosines.append(np.einsum("nkd,nd->nk", centers, unit_rows(batch.raw)))

    embed_share(embedder, images, options, compare)
    return gather_rows(cosines)
