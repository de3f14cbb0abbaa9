"""Encoded bytes -> upright RGB pixels -> the network's input."""

import io
import re
import warnings
from collections.abc import Callable
from contextlib import suppress

import cv2
import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from plsc.errors import UserError
from plsc.preprocessing import MIDDLE_GREY, Resizing
from plsc.settings.values import Size, sides

MAX_IMAGE_BYTES = 128 << 20
MAX_IMAGE_PIXELS = 80_000_000
IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".pbm",
    ".pgm",
    ".ppm",
    ".pnm",
    ".avif",
    ".heic",
    ".heif",
    ".hif",
)
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# libjpeg's warnings that part of a picture is lost. Its others are about habits of cameras, such as padding.
_LOST_DATA = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)
_MOST_ASPECT = 32
_OF_PILLOW = {"bicubic": Image.Resampling.BICUBIC, "pillow_bilinear": Image.Resampling.BILINEAR}


class BrokenImage(UserError):
    """One image cannot be read. Training replaces it; everything else stops."""


def resize(pixels: np.ndarray, size: Size, resize_filter: str = "area") -> np.ndarray:
    # OpenCV and Pillow have the width first.
    old = pixels.shape[1::-1]
    new = sides(size)[::-1]
    if old == new:
        return pixels
    if resize_filter == "bilinear":
        return cv2.resize(pixels, new)
    if resize_filter in _OF_PILLOW:
        return np.asarray(Image.fromarray(pixels).resize(new, _OF_PILLOW[resize_filter]))
    smaller = min(old[0], new[0]), min(old[1], new[1])
    if smaller not in (old, new):
        # OpenCV averages over areas only when no side grows, and would alias the side that shrinks.
        pixels = cv2.resize(pixels, smaller, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, new, interpolation=cv2.INTER_AREA if smaller == new else cv2.INTER_LINEAR)


def fit(pixels: np.ndarray, size: Size, resizing: Resizing) -> np.ndarray:
    """Resized, and then cropped around the centre, with the rounding of timm and transformers."""
    height, width = sides(size)
    whole = [int(side / resizing.crop_share + 1e-6) for side in (height, width)]
    if resizing.resize_mode == "crop":
        old = pixels.shape[:2]
        cut = 0 if whole[1] * old[0] > whole[0] * old[1] else 1  # the axis that is too long
        fitted = 1 - cut
        # A very long image is cut first, since all of it would be enlarged.
        pixels = _centre(pixels, [min(side, _MOST_ASPECT * old[fitted]) for side in old], int)
        scaled = whole[fitted] * pixels.shape[cut] // old[fitted]
        whole[cut] = max(scaled, whole[cut])
    resized = resize(pixels, (whole[0], whole[1]), resizing.resize_filter)
    return _centre(resized, [height, width], round if resizing.crop_rounding == "even" else int)


def _centre(pixels: np.ndarray, size: list[int], rounded: Callable[[float], int]) -> np.ndarray:
    top, left = (rounded((old - new) / 2) for old, new in zip(pixels.shape, size, strict=False))
    return pixels[top : top + size[0], left : left + size[1]]


def preprocess(pixels: np.ndarray) -> np.ndarray:
    """RGB uint8 `[..., height, width, 3]` -> the standard input, float32 `[..., 3, height, width]`."""
    *batch, height, width, _ = pixels.shape
    result = np.empty((*batch, 3, height, width), np.float32)
    if result.size:
        # OpenCV splits the channels four times as fast as NumPy's transposed copy.
        for channel, plane in enumerate(cv2.split(pixels.reshape(-1, width, 3))):
            result[..., channel, :, :] = plane.reshape(*batch, height, width)
    result -= MIDDLE_GREY
    result /= MIDDLE_GREY
    return result


def decode_image(encoded: bytes) -> np.ndarray:
    """Upright RGB uint8 `[height, width, 3]`."""
    try:
        pixels = _decode_jpeg(encoded) if encoded.startswith(b"\xff\xd8") else None
        return _decode_any(encoded) if pixels is None else pixels
    except BrokenImage:
        raise
    except Image.UnidentifiedImageError:
        raise BrokenImage("not an image" if encoded else "empty file") from None
    except Exception as error:  # Pillow's decoders report damage with many exception types.
        raise BrokenImage(f"damaged image ({error})") from None


def _decode_jpeg(encoded: bytes) -> np.ndarray | None:
    """The fast route, which also notices missing data; None for the JPEGs that it leaves to Pillow."""
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(encoded)
    except (ValueError, KeyError):
        return None
    if colorspace in ("CMYK", "YCCK"):
        return None
    _check_size(width, height)
    # With an aligned buffer, libjpeg-turbo bypasses the cache. That is slower, as the pixels are read next.
    unaligned = np.empty(height * width * 3 + 1, np.uint8)[1:]
    try:
        pixels = simplejpeg.decode_jpeg(encoded, buffer=unaligned)
    except ValueError as error:
        if _LOST_DATA.search(str(error)):
            raise
        return None
    if _may_have_exif(encoded):
        image = Image.fromarray(pixels)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image.info = Image.open(io.BytesIO(encoded), formats=["JPEG"]).info
            return np.asarray(_upright(image))
    return pixels


def _may_have_exif(jpeg: bytes) -> bool:
    """Step over the metadata segments at the start, which is much quicker than searching the file."""
    offset = 2
    while (marker := jpeg[offset + 1]) >= 0xE0:
        if marker in (0xE1, 0xFF):  # EXIF's segment, or padding that hides what comes next.
            return True
        offset += 2 + (jpeg[offset + 2] << 8 | jpeg[offset + 3])
    return False


def _decode_any(encoded: bytes) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Remarks on metadata and size, which name no file.
        image: Image.Image = Image.open(io.BytesIO(encoded), formats=_formats(encoded))
        _check_size(*image.size)
        image.load()
        return rgb_pixels(_upright(image))


def rgb_pixels(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip instead of scaling.
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.mode == "F":
        raise BrokenImage("floating-point pixels have no fixed range; save the image with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _formats(encoded: bytes) -> tuple[str, ...]:
    if encoded[4:8] != b"ftyp" or encoded[8:12] not in _HEIC_BRANDS or b"avif" in encoded[:40]:
        return _FORMATS
    try:
        import pi_heif
    except ImportError:
        raise BrokenImage("a HEIC photo needs pi-heif: pip install 'plsc-static[heic]'") from None
    pi_heif.register_heif_opener()
    return ("HEIF",)


def _upright(image: Image.Image) -> Image.Image:
    # Damaged metadata does not spoil the pixels.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise BrokenImage(f"{width}x{height} is above the limit of {MAX_IMAGE_PIXELS:,} pixels")
