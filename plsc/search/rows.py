"""Enrolled images: an identity, a path and an embedding for each."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from plsc.data.formats.folders import classes_of

Texts = Sequence[str] | np.ndarray


class Rows:
    """Enrolled images, sorted by identity. They never change.

    Texts are Python's strings, because NumPy's own are all as wide as the longest.
    """

    def __init__(self, identities: Texts, paths: Texts, embeddings: np.ndarray) -> None:
        self.identities = np.asarray(identities, object)
        self.paths = np.asarray(paths, object)  # empty for an image that was not a file
        self.embeddings = embeddings  # float32, of unit length
        if (self.identities[:-1] > self.identities[1:]).any():
            order = np.argsort(self.identities, kind="stable")
            self.identities = self.identities[order]
            self.paths = self.paths[order]
            self.embeddings = embeddings[order]
        is_last = np.ones(len(self), bool)
        is_last[:-1] = self.identities[:-1] != self.identities[1:]
        self.ends = np.flatnonzero(is_last) + 1  # of each identity's rows

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        identities = np.concatenate([part.identities for part in parts])
        paths = np.concatenate([part.paths for part in parts])
        embeddings = np.concatenate([part.embeddings for part in parts])
        return cls(identities, paths, embeddings)

    def __len__(self) -> int:
        return len(self.identities)

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        return Rows(self.identities[chosen], self.paths[chosen], self.embeddings[chosen])

    @property
    def names(self) -> list[str]:
        return self.identities[self.ends - 1].tolist()

    def without(self, *names: str) -> "Rows":
        kept = np.ones(len(self), bool)
        for name in names:
            start = np.searchsorted(self.identities, name, "left")
            kept[start : np.searchsorted(self.identities, name, "right")] = False
        return self if kept.all() else self[kept]

    def marks(self) -> Iterator[tuple[str, int]]:
        """What tells the rows apart, within one process."""
        return zip(self.identities, (hash(row.tobytes()) for row in self.embeddings), strict=True)


def difference(before: Sequence[Rows], after: Sequence[Rows]) -> tuple[set[str], list[Rows]]:
    """The names to remove from `before`, and the rows to add then, to get `after`."""
    old = Counter(key for part in before for key in part.marks())
    new = Counter(key for part in after for key in part.marks())
    removed = {name for name, _ in old - new}
    added = []
    for part in after:
        is_added = [key not in old or key[0] in removed for key in part.marks()]
        added.append(part[np.array(is_added, bool)])
    return removed, list(filter(len, added))


def identities_from_paths(paths: Sequence[str], root: str, class_depth: int | None) -> list[str]:
    """An image's folder below `root` is its identity. An image in `root` itself is named after its file."""
    own = [os.path.dirname(path) for path in paths]
    inner = {folder: os.path.relpath(folder or ".", root) for folder in set(own)}
    nested = sorted(folder for folder in inner if inner[folder] != ".")
    classes = classes_of(Path(root), [inner[folder] for folder in nested], class_depth)
    names = dict(zip(nested, classes, strict=True))
    return [
        normalize("NFC", names.get(folder) or Path(path).stem)
        for folder, path in zip(own, paths, strict=True)
    ]


def identities_without_a_root(paths: Sequence[str], class_depth: int | None) -> list[str]:
    """As in the releases that recorded no root: each innermost folder is an identity."""
    own = [os.path.dirname(path) for path in paths]
    whole = {folder: os.path.abspath(folder) for folder in set(own)}
    top = os.path.commonpath(list(whole.values()))
    names = {}
    for folder, path in whole.items():
        parts = Path(path).relative_to(top).parts[:class_depth]
        names[folder] = normalize("NFC", "/".join(parts) or os.path.basename(top))
    return [names[folder] for folder in own]
