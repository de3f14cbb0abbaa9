"""A run's output folder: never overwritten, and never shared by two live runs."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plsc.checkpoint.folder import newest_first
from plsc.errors import UserError
from plsc.training.reporting.metrics import METRICS

LOCK = "run.lock"


def refuse_overwriting(output: Path) -> None:
    metrics = output / METRICS
    if newest_first(output) or (os.path.isfile(metrics) and metrics.stat().st_size > 0):
        raise UserError(
            f"output {output} already holds a run: continue it with --resume True, or choose another --output"
        )


@contextmanager
def claim(output: Path, resume: bool) -> Iterator[None]:
    """Hold `output` for this run. The system lets go of it when the process ends, however it ends."""
    if output.exists() and not output.is_dir():
        raise UserError(f"output {output} is a file: give a folder")
    try:
        output.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(output / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UserError(f"cannot write to output {output}: {error.strerror}") from error
    try:
        _lock(descriptor, output)
        if not resume:
            refuse_overwriting(output)
        yield
    finally:
        os.close(descriptor)


def _lock(descriptor: int, output: Path) -> None:
    try:
        # Unlike flock, this lock does not pass to forked data workers, and it holds across hosts on NFS.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise UserError(f"cannot lock output {output}: {error.strerror}") from error
        holder = os.pread(descriptor, 200, 0).decode(errors="replace") or "another process"
        raise UserError(
            f"output {output} is in use by a running job ({holder}): stop it, or choose another --output"
        ) from None
