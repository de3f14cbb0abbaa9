"""Faces brought into ArcFace's standard pose by their five landmarks."""

import logging
from collections.abc import Callable
from contextlib import suppress

import cv2
import numpy as np

from plsc import launcher
from plsc.data.images.decoding import BrokenImage
from plsc.data.images.sources import ImageSource
from plsc.settings.values import Size, sides

log = logging.getLogger(__name__)

SIZE = 112
# The eyes, the tip of the nose and the corners of the mouth, in a square of that size.
STANDARD_LANDMARKS = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)
_JUDGED_IMAGES = 5


def similarity_transform(landmarks: np.ndarray, size: Size = SIZE) -> np.ndarray:
    """The 2x3 rotation, scale and shift that takes [5, 2] landmarks nearest to the standard ones.

    The standard square is scaled to the height of `size`, and centred in its width.
    """
    # With points as complex numbers, this is the least-squares line target = factor * source + shift.
    height, width = sides(size)
    source = landmarks @ [1, 1j]
    target = STANDARD_LANDMARKS @ [1, 1j] * height / SIZE + (width - height) / 2
    centred = source - source.mean()
    factor = np.vdot(centred, target) / np.vdot(centred, centred)
    shift = target.mean() - factor * source.mean()
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])


class AlignedFaces(ImageSource):
    """`landmarks_of` gives an image's five points, or raises `BrokenImage`. `read` gives crops of `size`."""

    def __init__(self, photos: ImageSource, landmarks_of: Callable[[int], np.ndarray], size: Size = SIZE):
        self._photos = photos
        self._landmarks_of = landmarks_of
        self._size = sides(size)

    def __len__(self) -> int:
        return len(self._photos)

    def describe(self, index: int) -> str:
        return self._photos.describe(index)

    def read(self, index: int) -> bytes:
        """The crop is encoded as a PNG, so that a packed set has exactly the same pixels."""
        return cv2.imencode(".png", self.pixels(index, self._size)[..., ::-1])[1].tobytes()

    def pixels(self, index: int, size: tuple[int, int]) -> np.ndarray:
        landmarks = self._landmarks_of(index)
        photo = self._photos.pixels(index, size)
        if (landmarks > photo.shape[1::-1]).any(axis=1).all():
            raise BrokenImage("its landmarks all lie outside it; were they found at another size?")
        # A warp does not average, so a small crop is made at the standard size and resized afterwards.
        height = max(size[0], SIZE)
        width = round(size[1] * height / size[0])
        return cv2.warpAffine(photo, similarity_transform(landmarks, (height, width)), (width, height))


def some_sizes(images: ImageSource, size: Size) -> dict[int, tuple[int, ...]]:
    """The height and width of a few images, before they are resized to `size`."""
    sizes: dict[int, tuple[int, ...]] = {}
    if images.array:
        return sizes
    for index in np.unique(np.arange(_JUDGED_IMAGES) * len(images) // _JUDGED_IMAGES).tolist():
        with suppress(BrokenImage):
            sizes[index] = images.pixels(index, sides(size)).shape[:2]
    return sizes


def warn_of_whole_photos(images: ImageSource, size: Size = SIZE) -> None:
    """Warn if most images are far larger than the model's input, and of another shape.

    Photos of products may be like that, but crops of faces are not.
    """
    height, width = sides(size)
    sizes = some_sizes(images, size)
    whole = []
    for index, (high, wide) in sizes.items():
        is_large = min(high, wide) >= max(2 * height, 2 * width, 300)
        if is_large and not 0.8 < high / wide * width / height < 1.25:
            whole.append(f"{images.describe(index)} is {wide}x{high}")
    if 2 * len(whole) > len(sizes) and launcher.rank() == 0:
        log.warning(
            f"{whole[0]}, and looks like a whole photo, not a crop. It is only stretched to the model's "
            "size: align faces with --landmarks, or crop the images first"
        )
