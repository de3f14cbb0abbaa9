"""The Han and Hangul characters of a typeface, as small grey images."""

import logging
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from fontTools.ttLib import TTFont, TTLibError
from PIL import ImageFont

from plsc.errors import UserError
from plsc.glyphs.packages import Typeface

SIDE = 32
_INK_SIDE = 28
_DRAWN_SIZE = 64
# Unicode's unified ideographs with their extensions, and its Hangul syllables.
_BLOCKS = ((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xAC00, 0xD7A3), (0x20000, 0x2EBEF))


@dataclass(frozen=True)
class Drawn:
    name: str
    code_points: np.ndarray
    glyphs: np.ndarray  # uint8 [len(code_points), SIDE, SIDE], white on black


def draw(root: Path, typeface: Typeface, wanted: frozenset[int] | None = None) -> Drawn:
    """All its characters, or those that are `wanted`.

    A character map also lists blank glyphs, and placeholders that stand for many characters. So a character
    is left out unless it has ink and looks like no other.
    """
    glyphs: dict[int, np.ndarray] = {}
    for file in typeface.files:
        listed, font = _open(root / file, typeface.face)
        if wanted is not None:
            listed &= wanted
        for code_point in sorted(listed - glyphs.keys()):
            glyph = _glyph(font, chr(code_point))
            if glyph is not None:
                glyphs[code_point] = glyph
    pixels = np.array(list(glyphs.values()), np.uint8).reshape(-1, SIDE, SIDE)
    pictures = pixels.reshape(-1, SIDE * SIDE).view(f"V{SIDE * SIDE}")[:, 0]
    _, picture_of, uses = np.unique(pictures, return_inverse=True, return_counts=True)
    unique = uses[picture_of] == 1
    return Drawn(typeface.name, np.array(list(glyphs), np.int64)[unique], pixels[unique])


def _open(file: Path, face: int) -> tuple[set[int], ImageFont.FreeTypeFont]:
    logging.getLogger("fontTools").setLevel(logging.ERROR)  # It remarks on tables that do not matter here.
    try:
        with TTFont(file, fontNumber=face, lazy=True) as tables:
            listed = tables.getBestCmap() or {}
        font = ImageFont.truetype(file, _DRAWN_SIZE, face, layout_engine=ImageFont.Layout.BASIC)
    except (TTLibError, OSError) as error:
        raise UserError(f"{file} cannot be read as a font ({error})") from None
    return {point for point in listed if any(first <= point <= last for first, last in _BLOCKS)}, font


def _glyph(font: ImageFont.FreeTypeFont, character: str) -> np.ndarray | None:
    """The character's picture, cropped to its ink and centred with a margin."""
    mask = font.getmask(character)
    box = mask.getbbox()
    if box is None:
        return None
    ink = np.frombuffer(bytes(mask), np.uint8).reshape(mask.size[::-1])[box[1] : box[3], box[0] : box[2]]
    height, width = (max(round(side * _INK_SIDE / max(ink.shape)), 1) for side in ink.shape)
    top = (SIDE - height) // 2
    left = (SIDE - width) // 2
    glyph = np.zeros((SIDE, SIDE), np.uint8)
    resized = cv2.resize(ink, (width, height), interpolation=cv2.INTER_AREA)
    glyph[top : top + height, left : left + width] = resized
    return glyph
