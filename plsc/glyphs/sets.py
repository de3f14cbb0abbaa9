"""A set of characters or of words, with classes and typefaces left out for scoring.

OUTPUT                  the training set: most classes, in the training typefaces
OUTPUT/unseen/gallery   every class, in one training typeface
OUTPUT/unseen/probe     the left-out classes, in the left-out typefaces
"""

import multiprocessing
import sys
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from plsc.data import hashing
from plsc.data.formats.rendered import RenderedText
from plsc.drafts import draft_folder
from plsc.errors import UserError
from plsc.glyphs.drawing import SIDE, Drawn, draw
from plsc.glyphs.packages import GALLERY, TRAINING, WORD_LISTS, Typeface, require_installed
from plsc.progress import progress

_LEAST_TYPEFACES = 5


@dataclass(frozen=True)
class Kind:
    characters: int  # The most characters in a class's text.
    left_out_one_in: int
    images_per_class: int  # The most images of a class. Each is in another typeface.


KINDS = {"glyphs": Kind(1, 10, len(TRAINING)), "words": Kind(4, 100, 4)}


def write_set(kind: Kind, root: Path, probes: Sequence[Typeface], output: Path) -> dict[str, RenderedText]:
    """Draw from the packages under `root`, and return the three parts by their folders in `output`."""
    word_lists = WORD_LISTS if kind.characters > 1 else ()
    require_installed(root, (*TRAINING, *probes, *word_lists))
    if output.exists() and any(output.iterdir()):
        raise UserError(f"output_dir {output} is not empty; remove it or choose another")
    with draft_folder(output.parent) as scratch:
        gallery = draw(root, GALLERY)
        texts = set(map(chr, gallery.code_points.tolist()))
        for each in word_lists:
            texts.update(_words(root / each.files[0], each.encoding, kind.characters))
        others = [*(typeface for typeface in TRAINING if typeface != GALLERY), *probes]
        # Not forked: a forked child that garbage-collects one of its parent's Paddle executors crashes.
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            work = pool.map(partial(draw, root, wanted=frozenset(gallery.code_points.tolist())), others)
            drawn = [gallery, *progress(work, "Drawing", "typefaces", len(others))]
        parts = split(kind, texts, drawn[: len(TRAINING)], drawn[len(TRAINING) :])
        for folder, (text, typefaces) in parts.items():
            text.save(Path(scratch, "set", folder), typefaces)
        Path(scratch, "set").replace(output)
    return {folder: text for folder, (text, _) in parts.items()}


def split(
    kind: Kind, texts: Iterable[str], training: Sequence[Drawn], probes: Sequence[Drawn]
) -> dict[str, tuple[RenderedText, list[str]]]:
    """Each part with its typefaces' names. The first training typeface is the gallery's."""
    ordered = sorted(texts)
    labels = np.array([text.encode() for text in ordered])
    code_points = np.array(ordered, f"U{kind.characters}").view(np.uint32).reshape(len(ordered), -1)
    can_train = _can_draw(code_points, training)
    can_probe = _can_draw(code_points, probes)
    kept = can_train[:, :1] & (can_train.sum(axis=1, keepdims=True) >= _LEAST_TYPEFACES)
    # A hash of the text decides, so that a class stays on its side under other versions of the packages.
    hashes = np.array([zlib.crc32(label) for label in labels.tolist()])
    left_out = hashes[:, None] % kind.left_out_one_in == 0
    draws = np.where(can_train, hashing.uniform(hashing.stream("typefaces"), hashes, len(training)), 2)
    chosen = can_train & (draws.argsort(axis=1).argsort(axis=1) < kind.images_per_class)
    probed = kept & left_out & can_probe
    if not probed.any():
        raise UserError("the probe fonts have none of the left-out Han or Hangul characters")
    parts = {
        ".": (kept & ~left_out & chosen, training),
        "unseen/gallery": (kept, training[:1]),
        "unseen/probe": (probed, probes),
    }
    return {
        folder: (_rendered(labels, code_points, shown, typefaces), [each.name for each in typefaces])
        for folder, (shown, typefaces) in parts.items()
    }


def _words(file: Path, encoding: str, longest: int) -> set[str]:
    with open(file, encoding=encoding) as lines:
        return {word for line in lines for word in line.split()[:1] if len(word) <= longest}


def _glyph_numbers(typeface: Drawn) -> np.ndarray:
    """For each code point, its glyph's number from 1. It is 0 for an empty cell, and -1 if there is none."""
    numbers = np.full(sys.maxunicode + 1, -1, np.int32)
    numbers[0] = 0
    numbers[typeface.code_points] = np.arange(1, len(typeface.code_points) + 1)
    return numbers


def _can_draw(code_points: np.ndarray, typefaces: Sequence[Drawn]) -> np.ndarray:
    return np.stack([(_glyph_numbers(each)[code_points] >= 0).all(axis=1) for each in typefaces], axis=1)


def _rendered(
    labels: np.ndarray, code_points: np.ndarray, shown: np.ndarray, typefaces: Sequence[Drawn]
) -> RenderedText:
    """`shown[text, typeface]` says which images there are."""
    text_of, typeface_of = np.nonzero(shown)
    images = np.empty((len(text_of), code_points.shape[1]), np.int32)
    glyphs: list[np.ndarray] = []
    for number, typeface in enumerate(typefaces):
        own = _glyph_numbers(typeface)[code_points[text_of[typeface_of == number]]]
        used, cells = np.unique(own, return_inverse=True)
        images[typeface_of == number] = cells.reshape(own.shape) + sum(map(len, glyphs))
        glyphs.append(np.concatenate([np.zeros((1, SIDE, SIDE), np.uint8), typeface.glyphs])[used])
    counts = shown.sum(axis=1)
    return RenderedText(np.concatenate(glyphs), images, labels[counts > 0], np.cumsum(counts[counts > 0]))
