"""Hidden folders in which a command prepares its output, so that the output appears whole or not at all."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from plsc.errors import UserError

_PREFIX = ".plsc-draft-"
_ACCESS_LIST = "system.posix_acl_access"


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A new private folder in `parent`. Drafts that a killed command left there are removed first."""
    parent.mkdir(parents=True, exist_ok=True)
    for lock in parent.glob(f"{_PREFIX}*.lock"):
        # A live command holds its lock, and takes it before it makes its folder.
        if lock.with_suffix("").exists():
            with suppress(Timeout, OSError), FileLock(lock, timeout=0):
                _remove(lock)
    lock = parent / f"{_PREFIX}{uuid.uuid4().hex}.lock"
    with FileLock(lock):
        try:
            lock.with_suffix("").mkdir(mode=0o700)
            yield lock.with_suffix("")
        finally:
            _remove(lock)


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A path to write to, which becomes `file` if all goes well."""
    target = file.resolve()  # Through a link, the file itself is replaced.
    try:
        with draft_folder(target.parent) as folder:
            draft = folder / file.name
            yield draft
            with open(draft, "rb") as written:
                os.fsync(written.fileno())
            publish(draft, target)
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror or error}") from None


@contextmanager
def locked(file: Path) -> Iterator[None]:
    """For reading, changing and writing the file while no other editor does."""
    target = file.resolve()
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(target.with_name(f".{target.name}.lock")))
        except OSError as error:
            raise UserError(f"cannot write {file}: {error.strerror}") from None
        yield


def publish(draft: Path, target: Path) -> Path:
    """Put a finished file in place. Nobody may read it who could not read the file that it replaces."""
    if target.exists():
        _copy_access(target, draft)
    return draft.replace(target)


def _copy_access(source: Path, draft: Path) -> None:
    old = source.stat()
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.chown(draft, owner, group)
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            os.removexattr(draft, _ACCESS_LIST)  # The folder's default.
        with suppress(OSError):
            os.setxattr(draft, _ACCESS_LIST, os.getxattr(source, _ACCESS_LIST))
    mode = stat.S_IMODE(old.st_mode)
    if draft.stat().st_gid != old.st_gid:
        # The members of our group get what they had as others.
        mode = (mode & ~stat.S_IRWXG) | ((mode & stat.S_IRWXO) << 3)
    draft.chmod(mode)


def _remove(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    lock.unlink(missing_ok=True)
