"""Images that a Python caller hands over: paths, bytes, PIL images and arrays. Or a model's own arrays."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from plsc.data.formats.arrays import as_array, require_kind
from plsc.data.images.alignment import AlignedFaces
from plsc.data.images.decoding import BrokenImage, decode_image, rgb_pixels
from plsc.data.images.sources import ImageSource, read_file
from plsc.errors import UserError
from plsc.preprocessing import ArrayKind
from plsc.settings.values import Size

Encoded = bytes | bytearray | memoryview
ImageLike = str | os.PathLike[str] | Encoded | Image.Image | np.ndarray
# For each image, five (x, y) points in pixels, or None if it has no face.
LandmarksLike = Sequence[Any] | np.ndarray


class GivenImages(ImageSource):
    def __init__(self, images: Iterable[ImageLike], array: ArrayKind | None = None) -> None:
        self.array = array
        if array:
            arrays = (as_array(each, f"input {index}") for index, each in enumerate(images))
            self._images: list[Any] = [_fitted(each, array, index) for index, each in enumerate(arrays)]
            return
        if isinstance(images, str | os.PathLike | Image.Image | Encoded) or getattr(images, "ndim", 4) < 4:
            raise UserError("images must be a list; for one image, write [image]")
        self._images = list(images)
        for index, image in enumerate(self._images):
            if not isinstance(image, str | os.PathLike | Image.Image | Encoded) and not _is_rgb(image):
                found = (
                    f"{image.dtype} {list(image.shape)}"
                    if isinstance(image, np.ndarray)
                    else type(image).__name__
                )
                raise UserError(
                    f"image {index} is {found}; expected a path, the bytes of an image file, a PIL image, "
                    "or a uint8 RGB array [height, width, 3]"
                )

    def __len__(self) -> int:
        return len(self._images)

    def path(self, index: int) -> str:
        """Empty if the image is not a file."""
        image = self._images[index]
        return os.fspath(image) if isinstance(image, str | os.PathLike) else ""

    def describe(self, index: int) -> str:
        return self.path(index) or f"image {index}"

    def read(self, index: int) -> bytes:
        return cv2.imencode(".png", self.pixels(index, (0, 0))[..., ::-1])[1].tobytes()

    def pixels(self, index: int, size: tuple[int, int]) -> np.ndarray:
        image = self._images[index]
        if isinstance(image, np.ndarray):
            return image if self.array else np.ascontiguousarray(image)
        if isinstance(image, Encoded):
            return decode_image(bytes(image))
        if not isinstance(image, Image.Image):
            return decode_image(read_file(os.path.expanduser(image)))
        try:
            return rgb_pixels(ImageOps.exif_transpose(image))
        except OSError as error:
            raise BrokenImage(f"damaged image ({error})") from None

    def aligned(self, landmarks: LandmarksLike | None, size: Size) -> ImageSource:
        if landmarks is None:
            return self
        if self.array:
            raise UserError(f"the model takes arrays of {self.array}, which have no landmarks")
        if len(landmarks) != len(self):
            raise UserError(
                f"landmarks has {len(landmarks)} entries for {len(self)} image(s); give five points for each"
            )
        faces = [None if each is None else _five_points(index, each) for index, each in enumerate(landmarks)]

        def face(index: int) -> np.ndarray:
            points = faces[index]
            if points is None:
                raise BrokenImage("it has no landmarks")
            return points

        return AlignedFaces(self, face, size)


def _fitted(given: np.ndarray, kind: ArrayKind, index: int) -> np.ndarray:
    """Lists of Python's whole numbers arrive as int64, whatever the model takes."""
    converted = given.astype(kind.dtype) if given.dtype.kind == "i" else given
    fits = np.array_equal(converted, given)
    return require_kind(converted if fits else given, kind, f"input {index}", "the model takes")


def _is_rgb(image: object) -> bool:
    return (
        isinstance(image, np.ndarray)
        and image.dtype == np.uint8
        and image.shape[2:] == (3,)
        and image.size > 0
    )


def _five_points(index: int, given: Any) -> np.ndarray:
    try:
        points = np.asarray(given, float)
    except (TypeError, ValueError):
        points = np.empty(0)
    if points.shape not in ((5, 2), (10,)) or not np.isfinite(points).all():
        raise UserError(f"the landmarks of image {index} must be five (x, y) points")
    if np.ptp(points.reshape(5, 2), axis=0).max() < 2:
        raise UserError(f"the landmarks of image {index} lie within two pixels; give them in pixels")
    return points.reshape(5, 2)
