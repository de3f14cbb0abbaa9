"""Which part of a set is for training, where its folders, files or rows are divided into splits."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from plsc.errors import UserError

_TRAINING = ("train", "training")
_OTHERS = ("val", "valid", "validation", "dev", "eval", "test", "testing", "query", "gallery", "probe")


def split_named(names: Iterable[str]) -> str | None:
    """The first of these that is a split's whole name."""
    return next((name for name in map(str.lower, names) if name in _TRAINING + _OTHERS), None)


def kept_splits(place: Path, sizes: Counter[str | None], unit: str) -> tuple[set[str | None], list[str]]:
    """The splits to read, and what that leaves out. None stands for all that belongs to no split."""
    if len(sizes) == 1:
        return set(sizes), []
    if not sizes.keys() & _TRAINING:
        found = " and ".join(sorted(split or "others" for split in sizes))
        raise UserError(f"{place} holds the splits {found}, and none is `train`; give one by itself")
    kept = {split for split in sizes if split not in _OTHERS}
    return kept, [f"{sizes[split]:,} {unit} of the split {split}" for split in sizes if split not in kept]
