"""Enrolled images: an identity, a path and an embedding for each."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from plsc.data.dataset import group_by_class
from plsc.data.formats.folders import classes_of
from plsc.data.names import text_labels


@dataclass(frozen=True, eq=False)
class Rows:
    identities: np.ndarray  # str, sorted
    paths: np.ndarray  # str, and empty for an image that was not a file
    embeddings: np.ndarray  # float32, of unit length

    @classmethod
    def of(
        cls, identities: Sequence[str] | np.ndarray, paths: Sequence[str] | np.ndarray, embeddings: np.ndarray
    ) -> "Rows":
        rows = cls(np.asarray(identities, str), np.asarray(paths, str), embeddings)
        is_sorted = (rows.identities[:-1] <= rows.identities[1:]).all()
        return rows if is_sorted else rows[np.argsort(rows.identities, kind="stable")]

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        columns = zip(*((part.identities, part.paths, part.embeddings) for part in parts), strict=True)
        return parts[0] if len(parts) == 1 else cls.of(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.identities)

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        return Rows(self.identities[chosen], self.paths[chosen], self.embeddings[chosen])

    def without(self, identity: str) -> "Rows":
        kept = self.identities != identity
        return self if kept.all() else self[kept]

    @cached_property
    def ends(self) -> np.ndarray:
        """Where each identity's rows end."""
        return group_by_class(self.identities)[2] if len(self) else np.empty(0, np.int64)


def identities_from_paths(paths: Sequence[str], root: str, class_depth: int | None) -> list[str]:
    """An image's folder below `root` is its identity. An image in `root` itself is named after its file."""
    own = [os.path.dirname(path) for path in paths]
    inner = {folder: os.path.relpath(folder or ".", root) for folder in set(own)}
    nested = sorted(folder for folder in inner if inner[folder] != ".")
    classes = classes_of(Path(root), [inner[folder] for folder in nested], class_depth)
    names = dict(zip(nested, classes, strict=True))
    found = [names.get(folder) or Path(path).stem for folder, path in zip(own, paths, strict=True)]
    return [name.decode(errors="surrogateescape") for name in text_labels(found).tolist()]
