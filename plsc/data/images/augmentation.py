"""Random changes to training images."""

from dataclasses import dataclass

import cv2
import numpy as np

from plsc.data import hashing
from plsc.data.images.decoding import resize
from plsc.settings import check_fields, default
from plsc.settings.groups import AugmentationSettings

_LOWEST_RESOLUTION = 0.2
_KNOT_SPACES = 4  # along the shorter side
_STEPS = 64
_NEIGHBOURS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_LUMA = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class Augmentation:
    """Each amount is the most that an image is changed by; 0 turns the change off."""

    random_mirror: bool = default("random_mirror")
    random_crop: float = default("random_crop")
    color_jitter: float = default("color_jitter")
    low_resolution: float = default("low_resolution")
    rotation_jitter: float = default("rotation_jitter")
    scale_jitter: float = default("scale_jitter")
    shear_jitter: float = default("shear_jitter")
    shift_jitter: float = default("shift_jitter")
    jitter_fill: int | None = default("jitter_fill")
    elastic_jitter: float = default("elastic_jitter")
    stroke_jitter: float = default("stroke_jitter")

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def of(cls, settings: AugmentationSettings) -> "Augmentation":
        return cls(**{name: getattr(settings, name) for name in AugmentationSettings.model_fields})

    def apply(self, pixels: np.ndarray, key: np.uint64, positions: np.ndarray) -> None:
        """Change RGB uint8 `[n, height, width, 3]` in place; image i's draw follows from `positions[i]`."""
        height, width = pixels.shape[1:3]
        draws = hashing.uniform(key, positions, 18)
        mirror, blur, geometry, color, stroke = np.split(draws, [1, 3, 14, 17], axis=1)
        border = cv2.BORDER_REPLICATE if self.jitter_fill is None else cv2.BORDER_CONSTANT
        fill = (self.jitter_fill or 0,) * 3
        if self.random_mirror:
            for row in np.flatnonzero(mirror < 0).tolist():
                image = pixels[row]
                cv2.flip(image, 1, image)
        if self.stroke_jitter:
            for image, amount in zip(pixels, (self.stroke_jitter * stroke[:, 0]).tolist(), strict=True):
                morph = cv2.dilate if amount > 0 else cv2.erode
                changed = morph(image, _NEIGHBOURS)
                cv2.addWeighted(image, 1 - abs(amount), changed, abs(amount), 0, image)
        warps = self._warps(geometry, np.array([width, height]))
        jitters = (self.rotation_jitter, self.scale_jitter, self.shear_jitter, self.shift_jitter)
        if self.elastic_jitter:
            for image, (x, y) in zip(pixels, self._bent(warps, key, positions, height, width), strict=True):
                image[...] = cv2.remap(image, x, y, cv2.INTER_LINEAR, None, border, fill)
        elif self.random_crop or any(jitters):
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            for image, matrix in zip(pixels, warps, strict=True):
                image[...] = cv2.warpAffine(image, matrix, (width, height), None, flags, border, fill)
        if self.color_jitter:
            for image, factors in zip(pixels, 1 + self.color_jitter * color, strict=True):
                _recolor(image, *factors.tolist())
        if self.low_resolution:
            for image, (chance, amount) in zip(pixels, ((blur + 1) / 2).tolist(), strict=True):
                if chance < self.low_resolution:
                    share = _LOWEST_RESOLUTION + (1 - _LOWEST_RESOLUTION) * amount
                    small = max(int(height * share), 1), max(int(width * share), 1)
                    image[...] = resize(resize(image, small), (height, width))

    def _warps(self, draws: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Matrices from a pixel of the result to its source: crop and jitter in one resampling."""
        turn, shear, scale, shift, cut, place = np.split(draws.astype(np.float64), [1, 3, 5, 7, 9], axis=1)
        angle = np.radians(self.rotation_jitter * turn[:, 0])
        slant = np.tan(np.radians(self.shear_jitter * shear))
        one = np.ones_like(angle)
        zero = np.zeros_like(angle)
        rotation = _matrices(np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle))
        across = _matrices(one, slant[:, 0], zero, one)
        down = _matrices(one, zero, slant[:, 1], one)
        kept = 1 - self.random_crop * (cut + 1) / 2
        linear = (kept / (1 + self.scale_jitter * scale))[:, :, None] * (rotation @ across @ down)
        centre = (size - 1) / 2
        source_centre = centre + size * (self.shift_jitter * shift + (1 - kept) / 2 * place)
        return np.concatenate([linear, (source_centre - _times(linear, centre))[:, :, None]], axis=2)

    def _bent(
        self, warps: np.ndarray, key: np.uint64, positions: np.ndarray, height: int, width: int
    ) -> np.ndarray:
        """The source of each pixel, `[n, 2, height, width]`: the warp, with each knot of a grid moved."""
        side = min(height, width)
        downs, acrosses = (
            np.linspace(0, length - 1, round(_KNOT_SPACES * length / side) + 1) for length in (height, width)
        )
        knots = np.stack(np.broadcast_arrays(acrosses, downs[:, None], 1.0))
        moves = hashing.uniform(hashing.scramble(key, np.arange(1))[0], positions, 2 * knots[0].size)
        sources = np.einsum("nij,jyx->niyx", warps, knots)
        sources += self.elastic_jitter * side * moves.reshape(sources.shape)
        # Rounded, so that the products are exact whatever the BLAS and its threads.
        sources = np.rint(_STEPS * sources) / _STEPS
        return (_interpolation(downs) @ sources @ _interpolation(acrosses).T).astype(np.float32)


def _matrices(*entries: np.ndarray) -> np.ndarray:
    """`[n, 2, 2]` matrices from their four entries, row by row."""
    return np.stack(entries, axis=1).reshape(-1, 2, 2)


def _interpolation(knots: np.ndarray) -> np.ndarray:
    """`[pixels, knots]`: the weights of linear interpolation."""
    places = np.arange(knots[-1] + 1)
    before = np.stack([np.interp(places, knots, row) for row in np.triu(np.ones((len(knots),) * 2))], axis=1)
    return -np.diff(np.rint(_STEPS**2 * before) / _STEPS**2, append=0)


def _times(matrices: np.ndarray, point: np.ndarray) -> np.ndarray:
    """`matrices @ point`, in an order of operations that keeps earlier runs on squares bit for bit."""
    return point[0] * matrices.sum(axis=2) + (point[1] - point[0]) * matrices[:, :, 1]


def _recolor(image: np.ndarray, brightness: float, contrast: float, saturation: float) -> None:
    """All three changes are linear, so they make one colour matrix."""
    matrix = np.empty((3, 4))
    matrix[:, :3] = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    matrix[:, 3] = (1 - contrast) * (_LUMA @ cv2.mean(image)[:3])
    image[...] = cv2.transform(image, brightness * matrix)
