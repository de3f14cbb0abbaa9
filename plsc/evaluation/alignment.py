"""Faces brought into ArcFace's standard pose by their five landmarks."""

import cv2
import numpy as np

from plsc.data import BrokenImage, ImageSource, decode_image
from plsc.data.decoding import resize
from plsc.evaluation.wrapped_images import WrappedImages

SIZE = 112
# The eyes, the tip of the nose and the corners of the mouth.
STANDARD_LANDMARKS = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)


def similarity_transform(landmarks: np.ndarray) -> np.ndarray:
    """The 2x3 rotation, scale and shift that takes [5, 2] landmarks nearest to the standard ones."""
    # With points as complex numbers, this is the least-squares line target = factor * source + shift.
    source, target = landmarks @ [1, 1j], STANDARD_LANDMARKS @ [1, 1j]
    centred = source - source.mean()
    factor = np.vdot(centred, target) / np.vdot(centred, centred)
    shift = target.mean() - factor * source.mean()
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])


class AlignedFaces(WrappedImages):
    def __init__(self, pictures: ImageSource, landmarks: np.ndarray) -> None:
        super().__init__(pictures)
        self._landmarks = landmarks

    def fill(self, indices: np.ndarray, out: np.ndarray) -> dict[int, str]:
        failures = {}
        for row, index in enumerate(indices.tolist()):
            try:
                picture = decode_image(self.read(index))
            except BrokenImage as error:
                failures[row] = f"{self.describe(index)}: {error}"
                continue
            face = cv2.warpAffine(picture, similarity_transform(self._landmarks[index]), (SIZE, SIZE))
            out[row] = resize(face, out.shape[1])
        return failures
