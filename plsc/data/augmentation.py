"""Random changes to training images."""

from dataclasses import dataclass

import cv2
import numpy as np

from plsc.data import hashing
from plsc.data.decoding import resize
from plsc.errors import UserError

_UPPER_LIMITS = {
    "random_crop": 0.9,
    "color_jitter": 1,
    "low_resolution": 1,
    "rotation_jitter": 180,
    "scale_jitter": 0.9,
    "shear_jitter": 60,
    "shift_jitter": 0.5,
    "jitter_fill": 255,
}
_LOWEST_RESOLUTION = 0.2
_LUMA = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class Augmentation:
    """Each amount is the most that an image is changed by; 0 turns the change off."""

    random_mirror: bool = True  # Mirror half of the images.
    random_crop: float = 0.0  # Share of each side cut off, before stretching the rest back.
    color_jitter: float = 0.0  # Brightness, contrast and saturation are multiplied by 1 +- this.
    low_resolution: float = 0.0  # Share of the images that are shrunk and enlarged again.
    rotation_jitter: float = 0.0  # Degrees either way.
    scale_jitter: float = 0.0  # Width and height are each multiplied by 1 +- this.
    shear_jitter: float = 0.0  # Degrees either way.
    shift_jitter: float = 0.0  # Share of the side, either way.
    jitter_fill: int | None = None  # Grey level of what the jitter uncovers; None repeats the edge.

    def __post_init__(self) -> None:
        for name, limit in _UPPER_LIMITS.items():
            value = getattr(self, name)
            if value is not None and not 0 <= value <= limit:
                raise UserError(f"{name} must be from 0 to {limit}, not {value}")

    def apply(self, pixels: np.ndarray, key: np.uint64, positions: np.ndarray) -> None:
        """Change RGB uint8 `[n, size, size, 3]` in place; image i's draw depends on `positions[i]` alone."""
        size = pixels.shape[1]
        mirror, blur, geometry, color = np.split(hashing.uniform(key, positions, 17), [1, 3, 14], axis=1)
        if self.random_mirror:
            for row in np.flatnonzero(mirror < 0).tolist():
                image = pixels[row]
                cv2.flip(image, 1, image)
        if (
            self.random_crop
            or self.rotation_jitter
            or self.scale_jitter
            or self.shear_jitter
            or self.shift_jitter
        ):
            border = cv2.BORDER_REPLICATE if self.jitter_fill is None else cv2.BORDER_CONSTANT
            flags, fill = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (self.jitter_fill or 0,) * 3
            for image, matrix in zip(pixels, self._warps(geometry, size), strict=True):
                image[...] = cv2.warpAffine(image, matrix, (size, size), None, flags, border, fill)
        if self.color_jitter:
            for image, factors in zip(pixels, 1 + self.color_jitter * color, strict=True):
                _recolor(image, *factors.tolist())
        if self.low_resolution:
            for image, (chance, amount) in zip(pixels, ((blur + 1) / 2).tolist(), strict=True):
                if chance < self.low_resolution:
                    side = max(int(size * (_LOWEST_RESOLUTION + (1 - _LOWEST_RESOLUTION) * amount)), 1)
                    image[...] = resize(resize(image, side), size)

    def _warps(self, draws: np.ndarray, size: int) -> np.ndarray:
        """Matrices from a pixel of the result to its source: crop and jitter in one resampling."""
        turn, shear, scale, shift, cut, place = np.split(draws.astype(np.float64), [1, 3, 5, 7, 9], axis=1)
        angle = np.radians(self.rotation_jitter * turn[:, 0])
        slant = np.tan(np.radians(self.shear_jitter * shear))
        one, zero = np.ones_like(angle), np.zeros_like(angle)
        rotation, across, down = (
            np.stack(entries, axis=1).reshape(-1, 2, 2)
            for entries in (
                (np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)),
                (one, slant[:, 0], zero, one),
                (one, zero, slant[:, 1], one),
            )
        )
        kept = 1 - self.random_crop * (cut + 1) / 2
        linear = (kept / (1 + self.scale_jitter * scale))[:, :, None] * (rotation @ across @ down)
        centre = (size - 1) / 2
        source_centre = centre + size * (self.shift_jitter * shift + (1 - kept) / 2 * place)
        return np.concatenate([linear, (source_centre - centre * linear.sum(axis=2))[:, :, None]], axis=2)


def _recolor(image: np.ndarray, brightness: float, contrast: float, saturation: float) -> None:
    """All three changes are linear, so they make one colour matrix."""
    matrix = np.empty((3, 4))
    matrix[:, :3] = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    matrix[:, 3] = (1 - contrast) * (_LUMA @ cv2.mean(image)[:3])
    image[...] = cv2.transform(image, brightness * matrix)
