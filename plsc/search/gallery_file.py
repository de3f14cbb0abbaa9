"""The .npz file of a gallery or of `plsc inference --output`; see docs/reference/file-formats.md."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plsc.drafts import replacing
from plsc.errors import UserError
from plsc.models.identity import ModelIdentity
from plsc.search.rows import Rows, Texts, identities_from_paths, identities_without_a_root

_ROWS_AT_ONCE = 1024
_SPARE_CHARACTERS = 32

# The checksum of each array in a file. It tells whether somebody has changed the file.
Stamp = dict[str, int]


@dataclass(frozen=True, eq=False)
class Origin:
    """How the embeddings were made. Files of earlier releases lack some of this, or all."""

    model: str | None = None
    model_signature: np.ndarray | None = None
    mirror: bool | None = None
    resize_filter: str | None = None
    alignment: str | None = None
    resize_mode: str | None = None
    crop_share: float | None = None
    crop_rounding: str | None = None
    model_sketch: np.ndarray | None = None
    model_weights: str | None = None
    model_probe_range: str | None = None

    @property
    def model_identity(self) -> ModelIdentity | None:
        if self.model_signature is None:
            return None
        return ModelIdentity(
            self.model_signature, self.model_sketch, self.model_weights, self.model_probe_range
        )


class Contents(NamedTuple):
    rows: Rows
    origin: Origin
    stamp: Stamp


_ARRAYS = {"embeddings", "paths", "identities", "long_paths", "long_identities", "root"}
_ARRAYS.update(each.name for each in fields(Origin))


def stamp_of(file: Path) -> Stamp:
    """The checksums of the file's arrays. There are none if it is not an archive."""
    try:
        with zipfile.ZipFile(file) as archive:
            return _stamp(archive)
    except (OSError, zipfile.BadZipFile):
        return {}


def _stamp(archive: zipfile.ZipFile) -> Stamp:
    return {each.filename.removesuffix(".npy"): each.CRC for each in archive.infolist()}


def is_of_inference(file: Path) -> bool:
    """Whether `plsc inference` wrote it. Such embeddings can be computed again, but a gallery holds edits."""
    names = stamp_of(file).keys()
    return names >= {"paths", "embeddings", "model_signature"} and names <= _ARRAYS - {"identities"}


def write_gallery(file: Path, parts: Sequence[Rows], origin: Origin) -> Stamp:
    """The parts are written as one sorted table, which is never made in memory."""
    if others := sorted(stamp_of(file).keys() - _ARRAYS):
        raise UserError(f"{file} also holds the array {others[0]!r}, which an edit would lose")
    identities = np.concatenate([part.identities for part in parts])
    order = np.argsort(identities, kind="stable")
    paths = np.concatenate([part.paths for part in parts])
    with replacing(file) as draft, zipfile.ZipFile(draft, "w") as archive:
        shape = (len(order), parts[0].embeddings.shape[1])
        _write_blocks(archive, "embeddings", shape, np.dtype(np.float32), _in_order(parts, order))
        _write_texts(archive, "identities", identities[order])
        _write_texts(archive, "paths", paths[order])
        _write_origin(archive, origin)
        return _stamp(archive)


def write_embeddings(file: Path, paths: Texts, embeddings: np.ndarray, origin: Origin, root: str) -> None:
    """`root` is the folder in which the images were found."""
    with replacing(file) as draft, zipfile.ZipFile(draft, "w") as archive:
        _write_texts(archive, "paths", np.asarray(paths, object))
        _write_array(archive, "embeddings", embeddings)
        _write_array(archive, "root", root)
        _write_origin(archive, origin)


def _write_origin(archive: zipfile.ZipFile, origin: Origin) -> None:
    for each in fields(Origin):
        _write_array(archive, each.name, getattr(origin, each.name))


def _in_order(parts: Sequence[Rows], order: np.ndarray) -> Iterator[np.ndarray]:
    """Each part is sorted, so a block takes one stretch from each."""
    bounds = np.cumsum([0, *map(len, parts)])
    for first in range(0, len(order), _ROWS_AT_ONCE):
        rows = order[first : first + _ROWS_AT_ONCE]
        owners = np.searchsorted(bounds, rows, "right") - 1
        stretches = {}
        for owner in np.unique(owners).tolist():
            own = rows[owners == owner] - bounds[owner]
            stretches[owner] = parts[owner].embeddings[own[0] : own[-1] + 1]
        if len(stretches) == 1:
            yield from stretches.values()
            continue
        block = np.empty((len(rows), parts[0].embeddings.shape[1]), np.float32)
        for owner, stretch in stretches.items():
            block[owners == owner] = stretch
        yield block


def _write_texts(archive: zipfile.ZipFile, name: str, texts: np.ndarray) -> None:
    """NumPy pads every text to the longest. So unusually long texts are cut, and stored whole separately."""
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    is_long = lengths > 2 * lengths.sum() / max(len(texts), 1) + _SPARE_CHARACTERS
    dtype = np.dtype(f"U{lengths[~is_long].max(initial=1)}")
    blocks = (texts[first : first + _ROWS_AT_ONCE] for first in range(0, len(texts), _ROWS_AT_ONCE))
    _write_blocks(archive, name, texts.shape, dtype, blocks)
    long_rows: dict[str, list[int]] = {}
    for row in np.flatnonzero(is_long).tolist():
        long_rows.setdefault(texts[row], []).append(row)
    if long_rows:
        _write_array(archive, f"long_{name}", json.dumps(long_rows).encode())


def _write_blocks(
    archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[np.ndarray]
) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
        np.lib.format.write_array_header_1_0(
            stream, {"descr": dtype.str, "fortran_order": False, "shape": shape}
        )
        for block in blocks:
            stream.write(np.ascontiguousarray(block, dtype).view(np.uint8).data)


def _write_array(archive: zipfile.ZipFile, name: str, values: Any) -> None:
    if values is not None:
        with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
            np.lib.format.write_array(stream, np.asarray(values), allow_pickle=False)


def read_gallery(file: Path, class_depth: int | None = None) -> Contents:
    if not file.is_file():
        raise UserError(f"the gallery {file} {'is not a .npz file' if file.exists() else 'does not exist'}")
    try:
        with np.load(file) as saved:
            arrays = {name: values if values.ndim else values.item() for name, values in saved.items()}
            stamp = _stamp(saved.zip)
        embeddings = arrays["embeddings"].astype(np.float32, copy=False)
        texts = {"paths": arrays.pop("paths")}
        if "identities" in arrays:
            texts["identities"] = arrays.pop("identities")
        is_table = embeddings.ndim == 2 and all(
            each.shape == embeddings.shape[:1] and each.dtype.kind == "U" for each in texts.values()
        )
        for name in texts:
            texts[name] = texts[name].astype(object)
            for text, rows in json.loads(arrays.get(f"long_{name}", "{}")).items():
                texts[name][rows] = text
    except (ValueError, LookupError, TypeError, EOFError, AttributeError, zipfile.BadZipFile):
        raise UserError(f"{file} is not a gallery or a file of `plsc inference`, or it is damaged") from None
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    paths = texts["paths"]
    if not is_table or not (len(paths) or "identities" in texts):
        raise UserError(f"{file} must hold `paths`, and a row of `embeddings` for each")
    lengths = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings))
    if not np.isfinite(lengths).all():
        raise UserError(f"{file}: the embedding of {paths[~np.isfinite(lengths)][0]} is not finite")
    if np.abs(lengths - 1).max(initial=0) > 1e-5:
        embeddings /= np.maximum(lengths, 1e-30)[:, None]
    if "identities" in texts:
        identities = texts["identities"]
    elif "root" in arrays:
        identities = identities_from_paths(paths.tolist(), arrays["root"], class_depth)
    else:
        identities = identities_without_a_root(paths.tolist(), class_depth)
    origin = Origin(*(arrays.get(each.name) for each in fields(Origin)))
    return Contents(Rows(identities, paths, embeddings), origin, stamp)
