"""Rendered text: each image is a row of glyphs, put together when it is read.

The set is a folder of `.npy` files, which every rank and worker maps, and a `rendered.json` that marks it.
"""

import json
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from plsc.data.dataset import StoredDataset
from plsc.data.images.decoding import fit
from plsc.data.images.sources import ImageSource
from plsc.data.names import ClassNames
from plsc.errors import UserError
from plsc.preprocessing import Resizing

MARKER = "rendered.json"
_FORMAT = 1


class RenderedText(NamedTuple):
    glyphs: np.ndarray  # uint8 [glyphs, side, side]
    images: np.ndarray  # int32 [images, cells]: the glyph in each cell, with the images sorted by class
    labels: np.ndarray  # each class's text in UTF-8, ascending
    class_ends: np.ndarray

    def save(self, folder: Path, typefaces: list[str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in self._asdict().items():
            np.save(folder / f"{name}.npy", array)
        (folder / MARKER).write_text(json.dumps({"format": _FORMAT, "typefaces": typefaces}))


class RenderedImages(ImageSource):
    def __init__(self, folder: Path, glyphs: np.ndarray, images: np.ndarray) -> None:
        self._folder = folder
        self._glyphs = glyphs
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def describe(self, index: int) -> str:
        return f"{self._folder} image {index}"

    def read(self, index: int) -> bytes:
        return cv2.imencode(".png", np.hstack(self._glyphs[self._images[index]]))[1].tobytes()

    def fill(self, indices: np.ndarray, out: np.ndarray, resizing: Resizing = Resizing()) -> dict[int, str]:
        for image, cells in zip(out, np.asarray(self._glyphs[self._images[indices]]), strict=True):
            grey = np.ascontiguousarray(fit(np.hstack(cells), (out.shape[1], out.shape[2]), resizing))
            cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB, image)
        return {}


def open_rendered(folder: Path) -> StoredDataset:
    try:
        if json.loads((folder / MARKER).read_bytes())["format"] != _FORMAT:
            raise UserError(
                f"{folder} was written by a later release of plsc; generate it again with this one"
            )
        text = RenderedText(*(np.load(folder / f"{at}.npy", mmap_mode="r") for at in RenderedText._fields))
    except (ValueError, KeyError, TypeError, EOFError) as error:
        raise UserError(f"{folder} is damaged ({error}); generate it again") from None
    images = RenderedImages(folder, text.glyphs, text.images)
    return StoredDataset(images, ClassNames.of(folder.name, text.labels), text.class_ends)
