"""Indexes of large sets, built once and then mapped into every rank and worker.

They live in the user's cache and never beside the data, which may be read-only or shared.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
from filelock import FileLock

from plsc.cache import cache_folder
from plsc.drafts import draft_folder
from plsc.errors import UserError

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]
Build = Callable[[Path | None], Arrays]

# Smaller files are indexed in a moment, and would only litter the cache.
MIN_CACHED_BYTES = 1 << 20
_VERSION = 5

_writes = ContextVar("writes", default=True)


@contextmanager
def read_only() -> Iterator[None]:
    token = _writes.set(False)
    try:
        yield
    finally:
        _writes.reset(token)


def load_or_build(
    kind: str, build: Build, *, lists: Sequence[Path] = (), data: Sequence[Path] = (), always: bool = False
) -> Arrays:
    """`build(folder)`, remembered until a file changes. A list is known by its content.

    `data` is too large for that, so it is known by its ctime, which no program can set back. The folder is
    None if the index is not kept. With `always`, it is kept, and NAME.raw there becomes an array too.
    """
    files = [*data, *lists]
    if not always and sum(file.stat().st_size for file in lists or data) < MIN_CACHED_BYTES:
        return build(None)
    states = list(map(_state, data))
    home = cache_folder().absolute() / "indexes" / _digest(kind, files[0].resolve())
    entry = home / _digest(_VERSION, states, *map(_content, lists))
    if arrays := _load(entry):
        return arrays
    if not (_writes.get() or always):
        return build(None)
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(home.with_suffix(".lock")):  # One rank builds while the others wait.
            return _load(entry) or _store(build, entry)
    except OSError as error:
        problem = f"cannot keep the index of {files[0]} ({error}); set PLSC_CACHE_DIR to a writable folder"
        if always:
            raise UserError(problem) from None
        log.warning("%s", problem)
        return build(None)


def _state(file: Path) -> tuple[str, int, int, int]:
    status = file.stat()
    return file.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _content(file: Path) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    with open(file, "rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.digest()


def _load(entry: Path) -> Arrays:
    try:
        files = [entry / name for name in (entry / "arrays").read_text().split()]
        return {
            file.stem: np.memmap(file, mode="r") if file.suffix == ".raw" else np.load(file, mmap_mode="r")
            for file in files
        }
    except (OSError, ValueError, EOFError):
        return {}


def _store(build: Build, entry: Path) -> Arrays:
    shutil.rmtree(entry.parent, ignore_errors=True)  # Indexes of the file's earlier versions.
    entry.parent.mkdir(mode=0o700)  # It may hold copies of the images.
    with draft_folder(entry.parent) as draft:
        for name, array in build(draft).items():
            np.save(draft / f"{name}.npy", array)
        files = list(draft.iterdir())
        for file in files:
            with open(file, "rb") as written:
                os.fsync(written.fileno())
        (draft / "arrays").write_text(" ".join(file.name for file in files))
        draft.rename(entry)
    return _load(entry)
