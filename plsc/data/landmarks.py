"""Which of the faces in some lists of landmarks belongs to an image."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from unicodedata import normalize

import numpy as np

from plsc.data.formats.landmark_lists import read_landmarks
from plsc.data.images.alignment import SIZE, AlignedFaces
from plsc.data.images.decoding import IMAGE_SUFFIXES, BrokenImage
from plsc.data.images.sources import ImageSource
from plsc.errors import UserError
from plsc.settings.values import Size

_CLEARLY_LARGER = 2


class Landmarks:
    """A line belongs to one image: the file that it names from the list's folder, or the first to fit."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._faces: dict[tuple[Path, str], list[np.ndarray]] = defaultdict(list)
        self._files = files
        self._owners = dict[tuple[Path, str], str]()
        for file in files:
            for name, points in read_landmarks(file):
                self._faces[file, _key(name)].append(points)

    def aligned(self, images: ImageSource, size: Size = SIZE) -> AlignedFaces:
        if not images.are_files:
            raise UserError("--landmarks is for image files, and not for packed or generated sets, or shards")
        return AlignedFaces(images, lambda index: self._of(os.path.abspath(images.path(index))), size)

    def _of(self, path: str) -> np.ndarray:
        parts = _key(path).split("/")
        taken = ""
        for at, file in product(range(len(parts)), self._files):
            line = (file, "/".join(parts[at:]))
            if line in self._faces:
                beside = os.path.join(file.parent, line[1] + os.path.splitext(path)[1])
                owner = self._owners.setdefault(line, beside if os.path.exists(beside) else path)
                if os.path.realpath(owner) == os.path.realpath(path):
                    return _largest(self._faces[line])
                taken = f" (those of {line[1]!r} belong to {owner})"
        raise BrokenImage(f"it has no landmarks in {', '.join(map(str, self._files))}{taken}")


def _largest(faces: list[np.ndarray]) -> np.ndarray:
    distinct = np.unique(faces, axis=0)
    sizes = np.sqrt(distinct.var(axis=1).sum(axis=1))
    if np.count_nonzero(sizes * _CLEARLY_LARGER > sizes.max()) > 1:
        raise BrokenImage("its landmarks list several faces of a similar size; keep the right one's line")
    return distinct[sizes.argmax()]


def _key(name: str) -> str:
    name = os.path.normpath(normalize("NFC", name).replace("\\", "/"))
    stem = os.path.splitext(name)[0] if name.lower().endswith(IMAGE_SUFFIXES) else name
    return re.sub(r"^(\.\./|/)+", "", stem)
