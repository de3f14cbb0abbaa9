"""What a named layout declares."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from plsc.data.formats.text_table import cells_of, first_lines, read_lines
from plsc.data.hints import Hints
from plsc.data.pairs import PairSet
from plsc.data.rows import Row
from plsc.errors import UserError


@dataclass(frozen=True)
class Part:
    """A list or a folder of the set, by its path from the set's root. The first that exists is taken."""

    paths: Sequence[str]
    split: str = ""  # A row that names its own split overrides this.


@dataclass(frozen=True)
class Layout:
    names: Sequence[str]
    parts: Sequence[Part]
    is_signature: Callable[[Path], bool]  # Whether a part holds what only this set's does.
    read: Callable[[Path, Path], Iterator[Row]]  # `read(root, part)` yields rows with paths from the root.
    pairs: Callable[[Path, Hints], PairSet] | None = None  # its verification protocol
    # Its file names hold the identity and the camera. Other sets may be declared to be named in its way.
    has_camera_names: bool = False


def records(file: Path, width: int, skipped: int = 0) -> Iterator[list[str]]:
    """The cells of each line after the first `skipped`."""
    for at, (number, line) in enumerate(read_lines(file)):
        if at >= skipped:
            cells = cells_of(line)
            if len(cells) != width:
                raise UserError(f"{file} line {number}: expected {width} column(s), found {line[:100]!r}")
            yield cells


def line_of(file: Path, at: int) -> list[str]:
    """The cells of one of the first lines, or none."""
    lines = first_lines(file) if file.is_file() else []
    return cells_of(lines[at]) if at < len(lines) else []
