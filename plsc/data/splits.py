"""The words that name splits, and which split each use takes."""

import re
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path

from plsc.data.hints import Ambiguous, Hints, Use
from plsc.data.rows import GALLERY, QUERY
from plsc.errors import UserError

TRAINING = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "dev", "eval")
_TEST = ("test", "testing")
ROLES = {"query": QUERY, "probe": QUERY, "gallery": GALLERY}
WORDS = (*TRAINING, *_VALIDATION, *_TEST, *ROLES)
OUTSIDE = "/"  # The split of the stray images that lie beside the splits' folders.
_UNNAMED = "other"  # What `--split` calls the rows that are in no split, beside rows that are.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NOUN = re.compile(r"(data|image|img|face|photo|pic|file|list|split|shard|set)s?")
_SHOWN = 6
_PURPOSES = {Use.TRAINING: "train on", Use.VALIDATION: "score", Use.GALLERY: "enrol", Use.OTHER: "read"}


def words_in(name: str, compounds: bool = True) -> list[str]:
    """The splits' words in a name such as `image_train`, `TestSet`, `val2017` or the compound `trainset`."""
    words = [word.lower() for word in _WORD.findall(name)]
    if compounds:
        words = [_NOUN.sub("", word) for word in words]
    return [word for word in words if word in (*WORDS, "trainval")]


def split_named(names: Iterable[str]) -> str:
    """The first of these that is a split's word. A role counts before the split that it is a part of."""
    found = [name for name in map(str.lower, names) if name in WORDS]
    if found and found[0] not in TRAINING:
        return next((name for name in found if name in ROLES), found[0])
    return found[0] if found else ""


def chosen(place: Path, found: Collection[str], hints: Hints, known: Collection[str] = ()) -> set[str]:
    """Those of the splits that the use takes, or that the user asks for. A layout may know more words."""
    found = set(found) - {OUTSIDE}
    if not any(found):
        if set(hints.split) - set(TRAINING):
            raise UserError(
                f"{hints.split_flag} is {','.join(hints.split)}, but {place} has no splits; "
                "if a column holds them, give it as --split_column"
            )
        return found
    if hints.split:
        return {split for name in hints.split for split in _called(name, place, found, hints)}
    if not hints.asks:
        return {split for split in found if split in TRAINING or split not in WORDS} or found
    if len(found) == 1 and (hints.use in (Use.GALLERY, Use.OTHER) or not words_in(min(found))):
        return found
    if found <= {*WORDS, *known}:
        usual = _usual(found, hints.use)
        if usual:
            return usual
    noun = "splits" if len(found) > 1 else "split"
    raise Ambiguous(
        f"{place} holds the {noun} {shown(found)}; give {hints.split_flag} with the "
        f"one to {_PURPOSES[hints.use]}, or with several and commas between them"
    )


def shown(splits: Collection[str]) -> str:
    names = sorted(shlex.quote(split[:40] or _UNNAMED) for split in splits)
    more = " and more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def left_out(sizes: dict[str, int], kept: set[str], unit: str) -> list[str]:
    places = {split: f"of the split {shown([split])}" for split in sizes} | {OUTSIDE: "outside the splits"}
    return [f"{size:,} {unit} {places[split]}" for split, size in sizes.items() if split not in kept]


def _usual(found: set[str], use: Use) -> set[str]:
    if use is Use.GALLERY:
        return found & {"gallery"}
    if use is not Use.VALIDATION:
        return found & set(TRAINING)
    if roles := found & ROLES.keys():
        return roles if len(found) == 1 or ("gallery" in roles and len(roles) == 2) else set()
    candidates = found & set(_VALIDATION) or found & set(_TEST)
    return candidates if len(candidates) == 1 else set()


def _called(name: str, place: Path, found: Collection[str], hints: Hints) -> list[str]:
    """Find a split by its own name, or else by a word of the same meaning, as `val` for `validation`."""
    name = name.lower()
    synonyms = next((words for words in (TRAINING, _VALIDATION, _TEST) if name in words), ())
    same = [split for split in found if (split.lower() or _UNNAMED) == name]
    alike = [split for split in found if split in synonyms]
    if not same and len(alike) != 1:
        raise UserError(f"{hints.split_flag} is {name}, but {place} holds {shown(found)}")
    return same or alike
