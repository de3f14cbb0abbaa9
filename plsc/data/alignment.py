"""Faces brought into ArcFace's standard pose by their five landmarks."""

import logging
import weakref
from contextlib import suppress

import cv2
import numpy as np

from plsc import launcher
from plsc.data.decoding import BrokenImage, decode_image, resize
from plsc.data.sources import ImageSource, WrappedImages
from plsc.options.values import Size, sides

log = logging.getLogger(__name__)

SIZE = 112
# The eyes, the tip of the nose and the corners of the mouth.
STANDARD_LANDMARKS = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)

_SMALLEST_PHOTO, _JUDGED_IMAGES = 300, 5
_JUDGED: weakref.WeakSet[ImageSource] = weakref.WeakSet()


def similarity_transform(landmarks: np.ndarray) -> np.ndarray:
    """The 2x3 rotation, scale and shift that takes [5, 2] landmarks nearest to the standard ones."""
    # With points as complex numbers, this is the least-squares line target = factor * source + shift.
    source, target = landmarks @ [1, 1j], STANDARD_LANDMARKS @ [1, 1j]
    centred = source - source.mean()
    factor = np.vdot(centred, target) / np.vdot(centred, centred)
    shift = target.mean() - factor * source.mean()
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])


def misfit(landmarks: np.ndarray) -> np.ndarray:
    """How unlike the standard face each of [n, 5, 2] is, at any place, size and turn: 0 to 1."""
    source, target = (
        points - points.mean(-1, keepdims=True)
        for points in (landmarks @ [1, 1j], STANDARD_LANDMARKS @ [1, 1j])
    )
    likeness = np.abs(source.conj() @ target) / (
        np.linalg.norm(source, axis=1) * np.linalg.norm(target) + 1e-12
    )
    return np.sqrt(np.maximum(1 - likeness**2, 0))


class AlignedFaces(WrappedImages):
    def __init__(self, pictures: ImageSource, landmarks: np.ndarray) -> None:
        super().__init__(pictures)
        self._landmarks = landmarks

    def read(self, index: int) -> bytes:
        """As a PNG, so that a packed set has the very same pixels."""
        return cv2.imencode(".png", cv2.cvtColor(self._face(index), cv2.COLOR_RGB2BGR))[1].tobytes()

    def fill(self, indices: np.ndarray, out: np.ndarray) -> dict[int, str]:
        failures = {}
        for row, index in enumerate(indices.tolist()):
            try:
                out[row] = resize(self._face(index), (out.shape[1], out.shape[2]))
            except BrokenImage as error:
                failures[row] = f"{self.describe(index)}: {error}"
        return failures

    def _face(self, index: int) -> np.ndarray:
        picture, landmarks = decode_image(self._inner.read(index)), self._landmarks[index]
        if (landmarks > picture.shape[1::-1]).any(axis=1).all():
            raise BrokenImage("its landmarks all lie outside it; were they found at another size?")
        return cv2.warpAffine(picture, similarity_transform(landmarks), (SIZE, SIZE))


def warn_of_whole_photos(images: ImageSource, image_size: Size = SIZE) -> None:
    """They are far larger than the model's input, and have a camera's shape and not that of the input."""
    if images in _JUDGED:
        return
    _JUDGED.add(images)
    (height, width), shapes = sides(image_size), []
    for index in np.unique(np.arange(_JUDGED_IMAGES) * len(images) // _JUDGED_IMAGES).tolist():
        with suppress(BrokenImage):
            shapes.append((index, *decode_image(images.read(index)).shape[:2]))
    least = max(2 * max(height, width), _SMALLEST_PHOTO)
    whole = [
        each
        for each in shapes
        if min(each[1:]) >= least and not 0.8 < each[1] / each[2] * width / height < 1.25
    ]
    if 2 * len(whole) > len(shapes) and launcher.rank() == 0:
        index, *shape = whole[0]
        log.warning(
            "%s is %dx%d, and looks like a whole photo, not a crop. It is only stretched to the "
            "model's size: "
            "align faces with --landmarks, or crop the images first",
            *(images.describe(index), *shape[::-1]),
        )
