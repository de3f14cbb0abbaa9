"""Whether the native head has agreed with the stock ops on this card and build. The answer is kept."""

import contextlib
import hashlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from plsc import device, launcher
from plsc.cache import cache_folder

_PASSED = "passed"
_MOST_SECONDS = 240

_under_way = False


def failure(build_name: str) -> str | None:
    """None if the head has passed. Without an earlier answer, one rank of a host runs the comparison."""
    if _under_way:
        return None
    record = _record(build_name)
    try:
        if not record.exists():
            with FileLock(record.with_suffix(".lock")):
                if not record.exists() and (accident := _run()):
                    return accident
        verdict = record.read_text()
    except OSError as error:
        return f"cannot keep its result in {record.parent}: {error.strerror}"
    return None if verdict == _PASSED else verdict


def remember(build_name: str, disagreement: str | None) -> None:
    record = _record(build_name)
    unfinished = record.with_suffix(f".{launcher.rank()}")
    unfinished.write_text(disagreement or _PASSED)
    unfinished.replace(record)


@contextlib.contextmanager
def under_way() -> Iterator[None]:
    """Programs built inside get the native head unchecked, in order to check it."""
    global _under_way
    before, _under_way = _under_way, True
    try:
        yield
    finally:
        _under_way = before


def _record(build_name: str) -> Path:
    card = hashlib.sha256(device.current().description().encode()).hexdigest()[:12]
    return cache_folder() / f"{build_name}-{card}.verdict"


def _run() -> str | None:
    """In a process of its own, since a faulty kernel leaves the GPU unusable to its process.

    Returns what went wrong if there is no verdict. That is not kept: the card may just have been busy.
    """
    command = [sys.executable, "-m", "plsc.check.comparison"]
    try:
        done = subprocess.run(
            command, env=launcher.child_environment(), capture_output=True, text=True, timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it took over {_MOST_SECONDS} s"
    last_words = done.stderr.strip().splitlines()[-1:]
    return " ".join([f"it ended with status {done.returncode}", *last_words]) if done.returncode else None
