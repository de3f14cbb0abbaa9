import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from plsc.data import BrokenImage, decode_image, preprocess
from plsc.data.images.decoding import resize
from tests.data.samples import encode, noise

ROWS, COLUMNS = np.mgrid[:24, :32]
PICTURE = np.stack([ROWS * 10, COLUMNS * 8, 255 - ROWS * 4 - COLUMNS * 4], axis=2).astype(np.uint8)
GREY = PICTURE[..., 1]


def distance(pixels, expected):
    assert pixels.shape == expected.shape and pixels.dtype == np.uint8
    return np.abs(pixels.astype(int) - expected).max()


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "PPM"])
def test_lossless_formats_give_rgb(format):
    assert distance(decode_image(encode(PICTURE, format)), PICTURE) == 0


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "L"])
@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_modes(mode, progressive):
    image = Image.fromarray(PICTURE).convert(mode)
    encoded = encode(image, "JPEG", quality=100, subsampling=0, progressive=progressive)
    assert distance(decode_image(encoded), np.asarray(image.convert("RGB"))) <= 4


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_not_clipped(format):
    assert distance(decode_image(encode(GREY.astype(np.uint16) * 257, format)), np.dstack([GREY] * 3)) == 0


def test_palette_and_one_bit():
    palette = Image.fromarray(PICTURE).quantize(16)
    colors = np.array(palette.getpalette()).reshape(-1, 3)
    for format in ("PNG", "GIF"):
        assert distance(decode_image(encode(palette, format)), colors[np.asarray(palette)]) == 0
    assert distance(decode_image(encode(GREY > 100)), np.dstack([GREY > 100] * 3) * 255) == 0


def test_transparency_shows_white():
    opaque = COLUMNS[..., None] < 16
    encoded = encode(np.dstack([PICTURE, opaque * np.uint8(255)]))
    assert distance(decode_image(encoded), np.where(opaque, PICTURE, 255)) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation(format, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100, "subsampling": 0} if format == "JPEG" else {}
    encoded = encode(np.rot90(PICTURE, turns).copy(), format, exif=exif, **options)
    assert distance(decode_image(encoded), PICTURE) <= 4


def test_shrinking_averages_even_when_the_other_side_grows():
    stripes = np.zeros((4, 96, 3), np.uint8)
    stripes[:, ::3] = 255
    assert distance(resize(decode_image(encode(stripes)), 8), np.full((8, 8, 3), 85)) == 0


def test_preprocess():
    pixels = np.stack([PICTURE, 255 - PICTURE])
    expected = (pixels.astype(np.float32).transpose(0, 3, 1, 2) - 127.5) / 127.5
    np.testing.assert_array_equal(preprocess(pixels), expected, strict=True)
    np.testing.assert_array_equal(preprocess(pixels[0, :, ::-1]), expected[0, :, :, ::-1])
    assert preprocess(pixels[:0]).shape == (0, 3, 24, 32)


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_truncated_jpeg_is_broken_not_grey(ending):
    whole = encode(noise(0, 64), "JPEG")
    with pytest.raises(BrokenImage, match="damaged"):
        decode_image(whole[: len(whole) // 2] + ending)


def test_harmless_padding_in_a_jpeg():
    whole = encode(PICTURE, "JPEG")
    tables = whole.index(b"\xff\xdb")
    for padded in (whole + bytes(9), *(whole[:tables] + pad + whole[tables:] for pad in (b"\0\0", b"\xff"))):
        assert distance(decode_image(padded), decode_image(whole)) <= 1


def test_huge_dimensions_are_refused_from_the_header():
    jpeg = bytearray(encode(PICTURE, "JPEG"))
    png = bytearray(encode(PICTURE))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60000, 60000)
    struct.pack_into(">II", png, 16, 10000, 10000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for encoded in (jpeg, png):
        with pytest.raises(BrokenImage, match="above the limit"):
            decode_image(bytes(encoded))


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(["JPEG", "PNG", "GIF", "WEBP"]), st.integers(0, 10**6), st.binary(max_size=3))
def test_damage_gives_pixels_or_a_broken_image(format, place, patch):
    whole = encode(PICTURE, format)
    place %= len(whole)
    try:
        pixels = resize(decode_image(whole[:place] + (patch and patch + whole[place + len(patch) :])), 8)
    except BrokenImage as error:
        assert str(error)
    else:
        assert pixels.shape == (8, 8, 3)
