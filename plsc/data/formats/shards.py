"""What tar shards and parquet files share: choosing them, their rows, and reading by position."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plsc.data import index_cache, splits
from plsc.data.choosing import index_of
from plsc.data.columns import Columns
from plsc.data.formats.folders import label_by_folders
from plsc.data.hints import NO_COLUMN, PATH_COLUMN, Hints
from plsc.data.images.sources import ImageSource, read_file
from plsc.data.rows import Rows
from plsc.errors import UserError
from plsc.progress import progress

_NUMBERED = re.compile(r"(.*?)[0-9]+-of-([0-9]+)")


class Sample(NamedTuple):
    name: str
    columns: Columns
    cells: Sequence[str]
    start: int  # of the image's bytes
    size: int


# It yields the samples of a file. For a sample that is left out, it yields the reason.
Scan = Callable[[Path], Iterable[Sample | str]]


class ShardImages(ImageSource):
    """Image i is the `size[i]` bytes at `start[i]` of file number `shard[i]`."""

    def __init__(self, files: Sequence[Path], index: index_cache.Arrays) -> None:
        self._files = files
        self._index = index

    def __len__(self) -> int:
        return len(self._index["shard"])

    def describe(self, index: int) -> str:
        return f"{self._files[self._index['shard'][index]]} sample {self._index['row'][index]}"

    def read(self, index: int) -> bytes:
        # Opened for each image: a set can have more files than a process may hold open.
        shard, start, size = (self._index[name].item(index) for name in ("shard", "start", "size"))
        return read_file(self._files[shard], start, size)

    def listing(self, class_starts: np.ndarray) -> dict[str, np.ndarray]:
        return {"sizes": self._index["size"].astype(np.uint32)}


class Shards:
    """The files of the split that the use takes. The others are not opened, since they may have no labels."""

    def __init__(self, root: Path, found: Sequence[Path], hints: Hints) -> None:
        self._root = root
        self._hints = hints
        self._splits = file_splits(root, found, hints)
        sizes = Counter(self._splits.values())
        chosen = splits.chosen(root, sizes, hints) if len(sizes) > 1 else set(sizes)
        self.files = [file for file in found if self._splits[file] in chosen]
        self._left_out = splits.left_out(sizes, chosen, "file(s)")
        _refuse_gaps(self.files)
        if hints.layout != "shards":
            self._ask_about_namesakes()

    def _ask_about_namesakes(self) -> None:
        """Ask about files of one name in several folders.

        They may be the configs of one repository on the hub, which each number their classes from 0.
        """
        first: dict[tuple[str, str], Path] = {}
        for file in self.files:
            if "=" in file.parent.name:
                continue
            other = first.setdefault((self._splits[file], file.name), file)
            if other != file:
                self._hints.ask(
                    f"{other.parent} and {file.parent} each have a {file.name}. Give the folders "
                    "themselves, to keep their classes apart, or --layout shards if they are one set"
                )

    @property
    def key(self) -> str:
        """The key of this selection in the index cache."""
        return f"{self._root} {self._hints} {self._left_out}"

    def index(self, scan: Scan, are_names: Callable[[], bool] = bool) -> index_cache.Arrays:
        def where(rows: Rows, row: int) -> str:
            return f"{self.files[rows.places['shard'][row]]} sample {rows.places['row'][row]}"

        rows = Rows(self._root if len(self.files) > 1 else self.files[0], where)
        skipped = Counter[str]()
        for shard, file in enumerate(progress(self.files, "Indexing", "files")):
            for number, sample in enumerate(scan(file)):
                if isinstance(sample, str):
                    skipped[sample] += 1
                    continue
                sample.columns.watch_spare(rows, sample.cells)
                row = sample.columns.row(sample.name, sample.cells, self._splits[file])
                rows.assumed_label = sample.columns.assumed_label
                rows.add(row, shard=shard, row=number, start=sample.start, size=sample.size)
        rows.left_out += [*self._left_out, *(f"{count:,} {why}" for why, count in skipped.items())]
        rows.are_names = are_names()
        if self._hints.label_column == PATH_COLUMN and not any(rows.labels.texts) and len(rows):
            label_by_folders(rows, self._hints)
        return index_of(rows, self._hints, with_paths=False)


def file_splits(root: Path, files: Sequence[Path], hints: Hints) -> dict[Path, str]:
    """A file's split is a folder's whole name, or else a word of its own name that not all files have."""
    if hints.split_column == NO_COLUMN and hints.asks:
        return dict.fromkeys(files, "")
    words = {file: splits.words_in(file.stem, compounds=hints.asks) for file in files}
    shared = Counter(words[files[0]])
    for own in words.values():
        shared &= Counter(own)
    found = {}
    for file, own in words.items():
        folders = [part.removeprefix("split=") for part in file.relative_to(root).parts[:-1]]
        if hints.asks:
            telling = list(Counter(own) - shared) or own
            in_the_name = "+".join(telling)
        else:
            in_the_name = own[0] if own else ""
        found[file] = splits.split_named(folders) or in_the_name
    # Hugging Face and `plsc dataset pack` call the files of a set without splits `train`.
    is_whole = len(files) == 1 or set(found.values()) <= set(splits.TRAINING)
    return dict.fromkeys(files, "") if is_whole else found


def _refuse_gaps(files: Sequence[Path]) -> None:
    if len(files) < 2:
        return
    series = Counter(match.groups() for file in files if (match := _NUMBERED.match(str(file))))
    for (stem, count), present in series.items():
        if present < int(count):
            raise UserError(
                f"{stem}*-of-{count}: only {present} of these files are here. Fetch the others, "
                "or take `-of-` out of the names to use these alone"
            )
