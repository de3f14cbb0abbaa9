"""WebDataset's tar shards: the files of a sample lie together, as KEY.jpg and KEY.cls."""

import json
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from plsc.data import index_cache
from plsc.data.columns import HEADINGS, LABEL_HEADINGS, Columns
from plsc.data.dataset import StoredDataset
from plsc.data.formats.shards import Sample, ShardImages, Shards
from plsc.data.hints import PATH_COLUMN, Hints
from plsc.data.images.decoding import IMAGE_SUFFIXES
from plsc.errors import UserError

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_MAX_LABEL_BYTES = 1 << 20
# An archive ends in two blocks of zeros, and is then filled up to a whole record.
_SHORTEST_END = 2 * tarfile.BLOCKSIZE
_LONGEST_END = tarfile.RECORDSIZE + tarfile.BLOCKSIZE

Parts = dict[str, tarfile.TarInfo]


def open_tar_shards(root: Path, found: Sequence[Path], hints: Hints) -> StoredDataset:
    shards = Shards(root, found, hints)
    index = index_cache.load_or_build(
        f"tar {shards.key}", lambda _: shards.index(_Scanner(hints).scan), data=shards.files
    )
    return StoredDataset.of_index(ShardImages(shards.files, index), root.name, index)


class _Scanner:
    """A sample's small files and the fields of its KEY.json are its cells. The first gives the header."""

    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        declared = (hints.label_column, hints.split_column, hints.camera_column)
        self._endings = {"cls", *HEADINGS, *(name.lower() for name in declared if name)}
        self._header: list[str] = []
        self._columns: Columns | None = None

    def scan(self, file: Path) -> Iterator[Sample | str]:
        if file.suffix.lower() != ".tar":
            raise UserError(
                f"{file} is compressed, so no image can be read by itself; decompress it to a .tar"
            )
        try:
            with open(file, "rb") as stream:
                for key, parts in _samples(stream):
                    yield self._sample(file, key, parts, self._record(stream, parts))
        except tarfile.TarError as error:
            raise UserError(f"{file} is damaged, cut short or not a plain tar file ({error})") from None

    def _sample(self, file: Path, key: str, parts: Parts, record: dict[str, str]) -> Sample | str:
        images = [member for ending, member in parts.items() if f".{ending}".endswith(IMAGE_SUFFIXES)]
        asked = (self._hints.label_column or "").lower()
        usual = ("cls", *LABEL_HEADINGS) if not asked or self._hints.is_in_training else ()
        if asked == PATH_COLUMN and images:
            record = record | {PATH_COLUMN: ""}
        label = next((name for name in (asked, *usual) if name in record), None)
        if not images and label is None:
            return "sample(s) with neither an image nor a label"
        if len(images) != 1 or label is None:
            raise UserError(
                f"{file}: sample {key[:80]!r} has {', '.join(parts)[:80]}; expected one image of a known "
                f"kind, with KEY.{asked or 'cls'} next to it. If its label is elsewhere, give "
                f"--label_column, which is `{PATH_COLUMN}` for its folder. Unpack an archive "
                "of a list and its images"
            )
        if self._columns is None:
            self._header = [name for name in record if name != label]
            header = [label, *self._header]
            self._columns = Columns(
                str(file), header, range(len(header)), replace(self._hints, label_column="1")
            )
        cells = [record[label], *(record.get(name, "") for name in self._header)]
        return Sample(images[0].name, self._columns, cells, images[0].offset_data, images[0].size)

    def _record(self, stream: BinaryIO, parts: Parts) -> dict[str, str]:
        def text(member: tarfile.TarInfo) -> str:
            stream.seek(member.offset_data)
            return stream.read(min(member.size, _MAX_LABEL_BYTES)).decode("utf-8-sig").strip()

        record: dict[str, str] = {}
        # What cannot be read leaves the sample without a label, which is reported.
        with suppress(ValueError):
            record = {ending: text(member) for ending, member in parts.items() if ending in self._endings}
            fields = json.loads(text(parts["json"])) if "json" in parts else {}
            if not isinstance(fields, dict):
                return record
            for name, value in fields.items():
                if not isinstance(value, dict | list):
                    record.setdefault(name.lower(), "" if value is None else str(value))
        return record


def _samples(stream: BinaryIO) -> Iterator[tuple[str, Parts]]:
    """A sample ends where the key changes, or where one of its endings comes again."""
    key = ""
    parts = Parts()
    for member in _members(stream):
        folder, name = posixpath.split(member.name)
        stem, _, ending = name.partition(".")
        if parts and (posixpath.join(folder, stem) != key or ending.lower() in parts):
            yield key, parts
            parts = {}
        key = posixpath.join(folder, stem)
        parts[ending.lower()] = member
    if parts:
        yield key, parts


def _members(stream: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """The members of all the archives in the file, since `cat` may have joined several."""
    start = 0
    while True:
        stream.seek(start)
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            while member := archive.next():
                # Otherwise the archive would keep every member in memory.
                archive.members.clear()  # type: ignore[attr-defined]
                if not member.isdir() and not posixpath.basename(member.name).startswith("."):
                    if not member.isfile() or member.issparse():
                        raise tarfile.ReadError(f"{member.name[:80]!r} is a link or a sparse file")
                    yield member
        # tarfile ends quietly at a damaged header, at a hole of zeros, and at a cut between members.
        stream.seek(archive.offset)
        rest = stream.read(_LONGEST_END + 1)
        zeros = len(rest) - len(rest.lstrip(b"\0"))
        is_filled = zeros == _SHORTEST_END or (archive.offset + zeros - start) % tarfile.RECORDSIZE == 0
        if not _SHORTEST_END <= zeros <= _LONGEST_END or (zeros < len(rest) and not is_filled):
            raise tarfile.ReadError(f"no proper end at byte {archive.offset}")
        if zeros == len(rest):
            return
        start = archive.offset + zeros
