"""Identities that need no download: each is a weave of three coloured plaids.

Every picture shifts each plaid anew, changes zoom and contrast, and adds a stray plaid. Raw pixels then
say little about the identity, while a small network learns it in a few hundred steps. Mirroring a plaid
only shifts it, so it keeps the identity.
"""

from functools import cached_property

import cv2
import numpy as np

from plsc.data import hashing
from plsc.data.dataset import Dataset
from plsc.data.images.sources import ImageSource
from plsc.data.names import ClassNames
from plsc.errors import UserError
from plsc.preprocessing import Resizing

GENERATED = "generated"

_OWN_PLAIDS = 3
_MAX_CYCLES = 8
_OWN_CONTRAST = 70
_STRAY_CONTRAST = 20
_MAX_ZOOM = 0.05
_MAX_CONTRAST_CHANGE = 0.2
_STEPS = 64
_ENCODED_SIZE = 112


class GeneratedImages(ImageSource):
    """`images_per_class` images of each identity in turn. Populations share no identity."""

    def __init__(self, population: str, num_classes: int, images_per_class: int) -> None:
        self._population = population
        self._num_classes = num_classes
        self._images_per_class = images_per_class

    def __len__(self) -> int:
        return self._num_classes * self._images_per_class

    def describe(self, index: int) -> str:
        identity, view = divmod(index, self._images_per_class)
        return f"image {view} of generated identity {identity}"

    def read(self, index: int) -> bytes:
        pixels = self.load([index], _ENCODED_SIZE)[0]
        return cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()

    def fill(self, indices: np.ndarray, out: np.ndarray, resizing: Resizing = Resizing()) -> dict[int, str]:
        identities, views = np.divmod(indices, self._images_per_class)
        pictures = hashing.scramble(hashing.scramble(hashing.stream(self._population), identities), views)
        own = hashing.uniform(hashing.stream("plaids", self._population), identities, _OWN_PLAIDS * 5)
        stray = hashing.uniform(hashing.stream("stray"), pictures, 5)
        plaids = np.concatenate([own, stray], axis=1).reshape(len(indices), _OWN_PLAIDS + 1, 5)
        rows, columns = _factors(plaids, pictures, out.shape[1])
        if out.shape[2] != out.shape[1]:
            _, columns = _factors(plaids, pictures, out.shape[2])
        for image, down, across in zip(out, rows, columns, strict=True):
            # The factors are rounded so that this product is exact, whatever the BLAS and its threads.
            levels = down @ across
            levels += 128
            image[...] = levels.clip(0, 255, out=levels).reshape(image.shape)
        return {}


def _factors(plaids: np.ndarray, pictures: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """`[n, size, plaids]` and `[n, plaids, size * 3]`, whose product is each picture.

    A plaid is five numbers: its vertical and horizontal frequency, and its colour.
    """
    count = plaids.shape[1]
    view = hashing.uniform(hashing.stream("view"), pictures, 2 * count + 2)
    phases = view[:, 2:].reshape(-1, count, 2)
    zoom = view[:, :1, None]
    contrast = view[:, 1:2, None]
    cycles = _MAX_CYCLES * (plaids[..., :2] + 1) / 2 * (1 + _MAX_ZOOM * zoom)
    places = (np.arange(size) + 0.5) / size
    waves = np.cos(np.pi * (2 * cycles[..., None] * places + phases[..., None]))
    strengths = np.array([_OWN_CONTRAST] * _OWN_PLAIDS + [_STRAY_CONTRAST])[:, None]
    colors = strengths * (1 + _MAX_CONTRAST_CHANGE * contrast) * plaids[..., 2:]
    rows = np.rint(_STEPS * waves[:, :, 0]).transpose(0, 2, 1) / _STEPS
    columns = np.rint(waves[:, :, 1, :, None] * colors[:, :, None, :]).reshape(-1, count, size * 3)
    return rows.astype(np.float32), columns.astype(np.float32)


class GeneratedIdentities(Dataset):
    """A learnable training set of any class count, drawn at any image size, that takes no memory."""

    def __init__(self, num_classes: int, images_per_class: int = 20) -> None:
        if num_classes < 1 or images_per_class < 1:
            raise UserError(
                f"generated data needs num_classes and images_per_class of 1 or more, "
                f"not {num_classes} and {images_per_class}"
            )
        self._images_per_class = images_per_class
        self.images = GeneratedImages("training", num_classes, images_per_class)
        self.class_names = ClassNames.of(GENERATED, range(num_classes))

    @cached_property
    def class_ends(self) -> np.ndarray:  # type: ignore[override]
        return np.arange(1, self.num_classes + 1) * (len(self) // self.num_classes)

    def labels_of(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(indices, np.int64) // self._images_per_class

    @property
    def fingerprint(self) -> str:
        return f"{GENERATED}-{self.num_classes}x{self._images_per_class}"
