"""Indexes of large sets, built once and then mapped into every rank and worker.

They live in the user's cache and never beside the data, which may be read-only or shared.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock

from plsc.cache import cache_folder

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

# Smaller files are indexed in a moment, and would only litter the cache.
MIN_CACHED_BYTES = 1 << 20
_VERSION = 2

_writes = True


@contextmanager
def read_only() -> Iterator[None]:
    global _writes
    _writes = False
    try:
        yield
    finally:
        _writes = True


def load_or_build(
    kind: str, build: Callable[[], Arrays], *, lists: Sequence[Path] = (), data: Sequence[Path] = ()
) -> Arrays:
    """`build()`, remembered until a file changes. A list is known by its content.

    `data` is too large for that, so it is known by the time of its last change, which no program can set
    back.
    """
    files = [*data, *lists]
    if sum(file.stat().st_size for file in lists or data) < MIN_CACHED_BYTES:
        return build()
    states = [
        (file.name, (state := file.stat()).st_size, state.st_mtime_ns, state.st_ctime_ns) for file in data
    ]
    home = cache_folder().absolute() / "indexes" / _digest(kind, files[0].resolve())
    entry = home / _digest(_VERSION, states, *map(_content, lists))
    arrays = _load(entry)
    if arrays is not None or not _writes:
        return arrays or build()
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(home.with_suffix(".lock")):  # One rank builds while the others wait.
            arrays = _load(entry)
            if arrays is None:
                arrays = build()
                _store(arrays, entry)
            return _load(entry) or arrays
    except OSError as error:
        log.warning(
            "cannot keep the index of %s (%s); set PLSC_CACHE_DIR to a writable folder", files[0], error
        )
        return arrays or build()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _content(file: Path) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    with open(file, "rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.digest()


def _load(entry: Path) -> Arrays | None:
    try:
        names = (entry / "arrays").read_text().split()
        return {name: np.load(entry / f"{name}.npy", mmap_mode="r") for name in names} or None
    except (OSError, ValueError, EOFError):
        return None


def _store(arrays: Arrays, entry: Path) -> None:
    shutil.rmtree(entry.parent, ignore_errors=True)  # Indexes of the file's earlier versions.
    draft = entry.with_suffix(".partial")
    draft.mkdir(parents=True)
    for name, array in arrays.items():
        with open(draft / f"{name}.npy", "wb") as file:
            np.save(file, array)
            file.flush()
            os.fsync(file.fileno())
    (draft / "arrays").write_text(" ".join(arrays))
    draft.rename(entry)
