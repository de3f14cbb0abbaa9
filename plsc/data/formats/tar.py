"""WebDataset's tar shards: the files of a sample lie together, as KEY.jpg and KEY.cls."""

import json
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from plsc.data import index_cache
from plsc.data.dataset import Hints, StoredDataset
from plsc.data.formats.shards import ShardImages, build_index, cache_key, training_files
from plsc.data.images.decoding import IMAGE_SUFFIXES
from plsc.data.labels import LABEL_HEADINGS, LabelReader
from plsc.errors import UserError

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_MAX_LABEL_BYTES = 1 << 20
# An archive ends in two blocks of zeros, and is then filled up to a whole record.
_SHORTEST_END, _LONGEST_END = 2 * tarfile.BLOCKSIZE, tarfile.RECORDSIZE + tarfile.BLOCKSIZE

Parts = dict[str, tarfile.TarInfo]


def open_tar_shards(root: Path, found: Sequence[Path], hints: Hints) -> StoredDataset:
    files, left_out = training_files(root, found)
    index = index_cache.load_or_build(
        cache_key("tar", root, hints),
        lambda _: build_index(files, lambda file: _scan(file, hints.label_column), LabelReader()),
        data=files,
    )
    return StoredDataset.of_index(ShardImages(files, index), root.name, index, left_out)


def _scan(file: Path, label_column: str | None) -> Iterator[tuple[str, int, int] | str]:
    if file.suffix.lower() != ".tar":
        raise UserError(f"{file} is compressed, so no image can be read by itself; decompress it to a .tar")
    try:
        with open(file, "rb") as stream:
            for key, parts in _samples(stream):
                images = [member for ending, member in parts.items() if f".{ending}".endswith(IMAGE_SUFFIXES)]
                label = _label(stream, parts, label_column)
                if not images and label is None:
                    yield "sample(s) with neither an image nor a label"
                elif len(images) == 1 and label is not None:
                    yield label, images[0].offset_data, images[0].size
                else:
                    raise UserError(
                        f"{file}: sample {key[:80]!r} has {', '.join(parts)[:80]}; expected one image of a "
                        f"known kind, with KEY.{label_column or 'cls'} next to it. If its label is "
                        "elsewhere, give --label_column"
                    )
    except tarfile.TarError as error:
        raise UserError(f"{file} is damaged, cut short or not a plain tar file ({error})") from None


def _samples(stream: BinaryIO) -> Iterator[tuple[str, Parts]]:
    """A sample ends where the key changes, or where one of its endings comes again."""
    key, parts = "", Parts()
    for member in _members(stream):
        folder, name = posixpath.split(member.name)
        stem, _, ending = name.partition(".")
        if parts and (posixpath.join(folder, stem) != key or ending.lower() in parts):
            yield key, parts
            parts = {}
        key, parts[ending.lower()] = posixpath.join(folder, stem), member
    if parts:
        yield key, parts


def _members(stream: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """Those of all the archives in the file, since `cat` may have joined several."""
    start = 0
    while True:
        stream.seek(start)
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it would keep them all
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


def _label(stream: BinaryIO, parts: Parts, asked: str | None) -> str | None:
    def text(member: tarfile.TarInfo) -> str:
        stream.seek(member.offset_data)
        return stream.read(min(member.size, _MAX_LABEL_BYTES)).decode("utf-8-sig").strip()

    names = (asked,) if asked else ("cls", *LABEL_HEADINGS)
    try:
        for name in names:
            if name.lower() in parts:
                return text(parts[name.lower()])
        record = json.loads(text(parts["json"])) if "json" in parts else {}
    except ValueError:
        return None
    return next((str(record[name]) for name in names if isinstance(record, dict) and name in record), None)
