"""Identities that need no download: each is a small colour pattern, seen in varying light and pose.

The light is stronger than the pattern, so that raw pixels tell identities apart badly and a network has
something to learn. Patterns are symmetric, as faces nearly are, so mirroring keeps the identity.
"""

import cv2
import numpy as np

from plsc.data import hashing
from plsc.data.dataset import Dataset
from plsc.data.names import ClassNames
from plsc.data.sources import ImageSource
from plsc.errors import UserError

GENERATED = "generated"

_CELLS = 6
_PATTERN_CONTRAST = 45
_LIGHT_CONTRAST = 40
_NOISE_CONTRAST = 18
_MAX_TURN = 0.15  # Radians.
_MAX_ZOOM = 0.1
_MAX_SHIFT = 0.35  # Cells.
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

    def fill(self, indices: np.ndarray, out: np.ndarray) -> dict[int, str]:
        identities, views = np.divmod(indices, self._images_per_class)
        pictures = hashing.scramble(hashing.scramble(hashing.stream(self._population), identities), views)
        size = out.shape[1]
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        for cells, pose, row in zip(
            self._cells(identities, pictures), _poses(pictures, size), out, strict=True
        ):
            cv2.warpAffine(cells, pose, (size, size), row, flags, cv2.BORDER_REPLICATE)
        return {}

    def _cells(self, identities: np.ndarray, pictures: np.ndarray) -> np.ndarray:
        half = hashing.uniform(hashing.stream("pattern", self._population), identities, _CELLS**2 * 3 // 2)
        half = half.reshape(-1, _CELLS, _CELLS // 2, 3)
        pattern = np.concatenate([half, half[:, :, ::-1]], axis=2)
        noise = hashing.uniform(hashing.stream("noise"), pictures, _CELLS**2 * 3).reshape(pattern.shape)
        tint, across, down = hashing.uniform(hashing.stream("light"), pictures, 9).T.reshape(3, 3, -1, 1, 1)
        ramp = np.linspace(-1, 1, _CELLS, dtype=np.float32)
        light = np.moveaxis(1.5 * tint + across * ramp + down * ramp[:, None], 0, -1)
        cells = 128 + _PATTERN_CONTRAST * pattern + _LIGHT_CONTRAST * light + _NOISE_CONTRAST * noise
        return np.ascontiguousarray(cells.clip(0, 255), np.uint8)


def _poses(pictures: np.ndarray, size: int) -> np.ndarray:
    """Matrices from a pixel of the image to a place among the cells."""
    turn, zoom, across, down = hashing.uniform(hashing.stream("pose"), pictures, 4).T.astype(np.float64)
    step = (1 + _MAX_ZOOM * zoom) * _CELLS / size
    cos, sin = step * np.cos(_MAX_TURN * turn), step * np.sin(_MAX_TURN * turn)
    middle, centre = (_CELLS - 1) / 2, (size - 1) / 2
    left = middle + _MAX_SHIFT * across - (cos - sin) * centre
    top = middle + _MAX_SHIFT * down - (sin + cos) * centre
    return np.stack([cos, -sin, left, sin, cos, top], axis=1).reshape(-1, 2, 3)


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

    def labels_of(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(indices, np.int64) // self._images_per_class

    @property
    def fingerprint(self) -> str:
        return f"{GENERATED}-{self.num_classes}x{self._images_per_class}"
