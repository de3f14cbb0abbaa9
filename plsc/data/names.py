"""What each class was called in the user's data."""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from plsc.errors import UserError

MAX_NAME_BYTES = 1024

# Ascending and distinct: `range(n)`, an int64 array, or an array of UTF-8 byte strings.
Labels = range | np.ndarray


@dataclass(frozen=True, eq=False)
class ClassNames:
    """The label of every class id: each data set's labels in ascending order, one set after another."""

    sets: tuple[tuple[str, Labels], ...]
    unused: int = 0  # Classes at the end that `num_classes` asked for and no label stands for.
    marks: tuple[str, ...] = ()  # For each set, a checksum of some of its images, if they were at hand.

    @classmethod
    def of(cls, set_name: str, labels: Labels) -> "ClassNames":
        if _are_numbers(labels) and labels[-1] == len(labels) - 1:
            labels = range(len(labels))
        return cls(((set_name, labels),))

    def __len__(self) -> int:
        return sum(len(labels) for _, labels in self.sets) + self.unused

    def __getitem__(self, class_id: int) -> str:
        offset = range(len(self))[class_id]
        for set_name, (_, labels) in zip(self._set_names(), self.sets, strict=True):
            if offset < len(labels):
                label = labels[offset]
                text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
                return text if len(self.sets) == 1 else f"{set_name}/{text}"
            offset -= len(labels)
        return f"(unused {offset})"

    def ids_of(self, names: Sequence[str], by_order: bool = False) -> np.ndarray:
        """The class of each name as indexing gives it, or -1. A single set's own name may be left in."""
        ids = np.full(len(names), -1, np.int64)
        prefixes = [f"{normalize('NFC', name)}/" for name in self._set_names(by_order)]
        places = list(zip(prefixes, self._placed_sets(), strict=True))
        if len(places) == 1:
            places.append(("", places[0][1]))
        for prefix, (labels, start) in places:
            rows = [at for at, name in enumerate(names) if normalize("NFC", name).startswith(prefix)]
            if rows:
                without_prefix = [normalize("NFC", names[at])[len(prefix) :] for at in rows]
                found = _find(text_labels(without_prefix), labels)
                ids[rows] = np.where(found < 0, ids[rows], found + start)
        return ids

    def numbers(self) -> Labels | None:
        """The labels, if they are the numbers of a single set."""
        labels = self.sets[0][1]
        return labels if len(self.sets) == 1 and _are_numbers(labels) else None

    def hashes(self, ids: np.ndarray) -> np.ndarray:
        """A hash of each of these classes' labels. A label has the same hash in any set, however padded."""
        found = np.zeros(len(ids), np.uint32)
        for labels, start in self._placed_sets():
            inside = (start <= ids) & (ids < start + len(labels))
            own = ids[inside] - start
            if len(own):
                texts = without_padding(own if isinstance(labels, range) else labels[own])
                found[inside] = list(map(zlib.crc32, texts.tolist()))
        return found

    def are_positions(self, ids: np.ndarray) -> np.ndarray:
        """Whether each class is in a set labelled 0 to n-1. Elsewhere, such labels may mean other classes."""
        found = np.zeros(len(ids), bool)
        for labels, start in self._placed_sets():
            if isinstance(labels, range):
                found |= (start <= ids) & (ids < start + len(labels))
        return found

    def positions_in(self, other: "ClassNames") -> np.ndarray:
        """For each class here, the id of the class with the same label in `other`, or -1.

        Where either side joins several sets, each is compared with the one that has its images or its name.
        """
        positions = np.full(len(self), -1, np.int64)
        theirs = list(other._placed_sets())
        for number, (labels, start) in enumerate(self._placed_sets()):
            same = self._counterpart(number, other)
            if same is not None:
                found = _find(labels, theirs[same][0])
                positions[start : start + len(labels)] = np.where(found < 0, -1, found + theirs[same][1])
        return positions

    def set_marks(self) -> tuple[str, ...]:
        return self.marks or ("",) * len(self.sets)

    def _counterpart(self, number: int, other: "ClassNames") -> int | None:
        """The number of the set in `other` that this one stands for."""
        ours = [name for name, _ in self.sets]
        theirs = [name for name, _ in other.sets]
        marks = self.set_marks()
        their_marks = other.set_marks()
        if len(ours) == 1 and len(theirs) == 1:
            return 0
        if _shared(marks[number], marks, their_marks):
            return their_marks.index(marks[number])

        def namesakes(names: list[str], mine: Sequence[str], others: Sequence[str]) -> list[int]:
            """The sets that have this set's name, and that their images do not identify."""
            same_name = [at for at, name in enumerate(names) if name == ours[number]]
            return [at for at in same_name if not _shared(mine[at], mine, others)]

        own = namesakes(ours, marks, their_marks)
        named = namesakes(theirs, their_marks, marks)
        if named and len(own) != len(named):
            raise UserError(
                f"several sets have the same name, {ours[number]!r}, and their images do not show which is "
                "which; give all the sets that were trained on, in the same order"
            )
        return named[own.index(number)] if named else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. Labels 0..n-1 take no room in it."""
        arrays = {
            str(number): labels if _are_numbers(labels) else labels.view(np.uint8).reshape(len(labels), -1)
            for number, (_, labels) in enumerate(self.sets)
            if isinstance(labels, np.ndarray)
        }
        sets = [[name, len(labels)] for name, labels in self.sets]
        layout: dict[str, object] = {"sets": sets, "unused": self.unused}
        if self.marks:
            layout["marks"] = self.marks
        Path(path).write_bytes(save(arrays, {"class_names": json.dumps(layout)}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "ClassNames":
        try:
            with safe_open(path, "numpy") as file:
                layout = json.loads(file.metadata()["class_names"])
                arrays = {int(key): file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            sets: list[tuple[str, Labels]] = []
            for number, (name, count) in enumerate(layout["sets"]):
                labels = arrays.get(number, range(count))
                is_text = isinstance(labels, np.ndarray) and labels.ndim == 2
                sets.append((name, labels.view(f"S{labels.shape[1]}")[:, 0] if is_text else labels))
            return cls(tuple(sets), layout["unused"], tuple(layout.get("marks", ())))
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path}: cannot read the class names ({error})") from None

    def _set_names(self, by_order: bool = False) -> list[str]:
        """Sets of one name are told apart by their marks, which any order keeps, or else by number."""
        names = [name for name, _ in self.sets]
        marks = self.set_marks()
        shown = []
        for at, (name, mark) in enumerate(zip(names, marks, strict=True)):
            if names.count(name) > 1 and mark and marks.count(mark) == 1 and not by_order:
                name = f"{name} ({mark})"
            elif name in names[:at]:
                name = f"{name} ({names[:at].count(name) + 1})"
            shown.append(name)
        return shown

    def _placed_sets(self) -> Iterator[tuple[Labels, int]]:
        start = 0
        for _, labels in self.sets:
            yield labels, start
            start += len(labels)


def text_labels(names: Sequence[str]) -> np.ndarray:
    """Names as an array of UTF-8 strings, with accents in one form whichever system typed them."""
    return np.array([normalize("NFC", name).encode(errors="surrogateescape") for name in names], np.bytes_)


def as_array(labels: Labels) -> np.ndarray:
    return np.arange(len(labels)) if isinstance(labels, range) else labels


def _shared(mark: str, marks: Sequence[str], others: Sequence[str]) -> bool:
    return bool(mark) and marks.count(mark) == 1 and others.count(mark) == 1


def _are_numbers(labels: Labels) -> bool:
    return isinstance(labels, range) or labels.dtype.kind == "i"


def without_padding(labels: np.ndarray) -> np.ndarray:
    """As text, and with numbers in one spelling: 0998 is 998."""
    text = labels.astype(np.bytes_)
    short = np.char.lstrip(text, b"0")
    return np.where(np.char.isdigit(text), np.where(short == b"", b"0", short), text)


def _find(wanted: Labels, known: Labels) -> np.ndarray:
    wanted = as_array(wanted)
    known = as_array(known)
    if _are_numbers(wanted) and _are_numbers(known):
        return _places(wanted, known)
    exact = _places(wanted.astype(np.bytes_), known.astype(np.bytes_))
    return np.where(exact < 0, _places(without_padding(wanted), without_padding(known)), exact)


def _places(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    order = np.argsort(known)
    places = order[np.searchsorted(known, wanted, sorter=order).clip(max=len(known) - 1)]
    return np.where(known[places] == wanted, places, -1)
