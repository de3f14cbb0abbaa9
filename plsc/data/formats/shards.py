"""What tar shards and parquet files share: choosing them, one index over all, and reading by position."""

import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from plsc.data import index_cache
from plsc.data.dataset import Hints
from plsc.data.images.sources import ImageSource, read_file
from plsc.data.labels import LabelReader
from plsc.data.splits import kept_splits, split_named
from plsc.errors import UserError
from plsc.progress import progress

_NUMBERED = re.compile(r"(.*?)[0-9]+-of-([0-9]+)")

# For each sample of a file: its label, and the start and the size of its image. A reason stands for a sample
# that is left out.
Scan = Callable[[Path], Iterable[tuple[str, int, int] | str]]


class ShardImages(ImageSource):
    """Image i is the `size[i]` bytes at `start[i]` of file number `shard[i]`."""

    def __init__(self, files: Sequence[Path], index: index_cache.Arrays) -> None:
        self._files, self._index = files, index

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


def training_files(root: Path, files: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """The files of the training split, and what is left out.

    A split is a folder's or a file's whole name. Beside a training split, a word of a file's name is enough.
    """
    folders = {
        file: [part.removeprefix("split=") for part in file.relative_to(root).parts[:-1]] for file in files
    }
    words = {file: re.findall(r"[^\W\d_]+", file.stem.replace("-of-", "-")) for file in files}
    splits = {file: split_named(folders[file] + words[file]) for file in files}
    if not {"train", "training"} & set(splits.values()):
        splits = {file: split_named([*folders[file], " ".join(words[file])]) for file in files}
    kept, left_out = kept_splits(root, Counter(splits.values()), "file(s)")
    chosen = [file for file in files if splits[file] in kept]
    series = Counter(match.groups() for file in chosen if (match := _NUMBERED.match(str(file))))
    for (stem, count), present in series.items() if len(chosen) > 1 else ():
        if present < int(count):
            raise UserError(
                f"{stem}*-of-{count}: only {present} of these files are here. Fetch the others, "
                "or take `-of-` out of the names to use these alone"
            )
    return chosen, left_out


def build_index(files: Sequence[Path], scan: Scan, labels: LabelReader) -> index_cache.Arrays:
    columns, skipped = {name: array("q") for name in ("shard", "row", "start", "size")}, Counter[str]()
    for shard, file in enumerate(progress(files, "Indexing", "files")):
        for row, sample in enumerate(scan(file)):
            if isinstance(sample, str):
                skipped[sample] += 1
                continue
            labels.add(sample[0])
            for column, number in zip(columns.values(), (shard, row, *sample[1:]), strict=True):
                column.append(number)
    if not columns["row"]:
        raise UserError(f"{files[0]}{' and the files beside it' * (len(files) > 1)}: there are no images")
    order, classes = labels.grouped(lambda at: f"{files[columns['shard'][at]]} sample {columns['row'][at]}")
    arrays = {name: np.array(each, np.min_scalar_type(max(each)))[order] for name, each in columns.items()}
    return classes | arrays | {"left_out": np.array([f"{n:,} {why}" for why, n in skipped.items()], str)}


def cache_key(kind: str, root: Path, hints: Hints) -> str:
    return f"{kind} {root} {hints.label_column} {hints.earlier_rules}"
