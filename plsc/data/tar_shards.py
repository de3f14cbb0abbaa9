"""WebDataset's tar shards: the files of a sample lie together, as KEY.jpg and KEY.cls."""

import json
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from plsc.data.columns import LABEL_HEADINGS
from plsc.data.dataset import StoredDataset
from plsc.data.decoding import IMAGE_SUFFIXES
from plsc.data.shards import ShardImages, open_shards
from plsc.errors import UserError

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_MAX_LABEL_BYTES = 1 << 20


def open_tar_shards(root: Path, files: Sequence[Path], label_column: str | None) -> StoredDataset:
    return open_shards(root, files, ShardImages, lambda file: _scan(file, label_column), label_column)


def _scan(file: Path, label_column: str | None) -> Iterator[tuple[str, tuple[int, int]]]:
    if file.suffix.lower() != ".tar":
        raise UserError(
            f"{file} is compressed, so its images cannot be read one by one; decompress it to a .tar"
        )
    try:
        with tarfile.open(file, "r:") as archive:
            for key, group in groupby(_members(archive), lambda member: _split(member.name)[0]):
                parts = {_split(member.name)[1]: member for member in group}
                images = [member for ending, member in parts.items() if f".{ending}".endswith(IMAGE_SUFFIXES)]
                label = _label(archive, parts, label_column)
                if len(images) > 1 or (label is None if images else "cls" in parts):
                    raise UserError(
                        f"{file}: sample {key[:80]!r} has {', '.join(parts)[:80]}; expected one image, with "
                        f"KEY.{label_column or 'cls'} next to it. If its label is elsewhere, give "
                        "label_column"
                    )
                if images and label is not None:
                    yield label, (images[0].offset_data, images[0].size)
            # tarfile ends quietly at a damaged header, and where a file stops between two members.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no proper end at byte {archive.offset}")
    except tarfile.TarError as error:
        raise UserError(f"{file} is damaged, cut short or not a plain tar file ({error})") from None


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # or it would keep them all
        if not member.isdir() and not posixpath.basename(member.name).startswith("."):
            if not member.isfile() or member.issparse():
                raise tarfile.ReadError(f"{member.name[:80]!r} is a link or a sparse file")
            yield member


def _split(name: str) -> tuple[str, str]:
    """The key, and all that follows the first dot of the file's own name."""
    folder, own = posixpath.split(name)
    stem, _, ending = own.partition(".")
    return posixpath.join(folder, stem), ending.lower()


def _label(archive: tarfile.TarFile, parts: dict[str, tarfile.TarInfo], asked: str | None) -> str | None:
    def text(member: tarfile.TarInfo) -> str:
        archive.fileobj.seek(member.offset_data)
        return archive.fileobj.read(min(member.size, _MAX_LABEL_BYTES)).decode("utf-8-sig").strip()

    names = (asked,) if asked else ("cls", *LABEL_HEADINGS)
    try:
        for name in names:
            if name.lower() in parts:
                return text(parts[name.lower()])
        record = json.loads(text(parts["json"])) if "json" in parts else {}
    except ValueError:
        return None
    return next((str(record[name]) for name in names if isinstance(record, dict) and name in record), None)
