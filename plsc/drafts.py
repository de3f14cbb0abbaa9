"""Hidden folders in which a command prepares its output, so that the output appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from plsc.errors import UserError

_PREFIX = ".plsc-draft-"


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`. Drafts that a killed command left there are removed first."""
    parent.mkdir(parents=True, exist_ok=True)
    for lock in parent.glob(f"{_PREFIX}*.lock"):
        # A live command holds its lock, and takes it before it makes its folder.
        if lock.with_suffix("").exists():
            with suppress(Timeout, OSError), FileLock(lock, timeout=0):
                _remove(lock)
    lock = parent / f"{_PREFIX}{uuid.uuid4().hex}.lock"
    with FileLock(lock):
        try:
            lock.with_suffix("").mkdir()
            yield lock.with_suffix("")
        finally:
            _remove(lock)


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A path to write to, which becomes `file` if all goes well."""
    target = file.resolve()  # Through a link, the file itself is replaced.
    try:
        with draft_folder(target.parent) as folder:
            yield (draft := folder / file.name)
            with open(draft, "rb") as written:
                os.fsync(written.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror or error}") from None


def _remove(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    lock.unlink(missing_ok=True)
