"""Processes that make batches for a rank.

A worker is a fresh interpreter. Forking would copy the locks of Paddle's, gloo's and OpenMP's threads, and
multiprocessing's spawn would import the user's main script, and with it Paddle, in every worker. Indexes
and pixels are shared through unnamed files, which leave nothing behind when a process is killed.
"""

import mmap
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import BinaryIO

import cv2
import numpy as np

from plsc import launcher
from plsc.data.loading.batches import BatchMaker, Outcome
from plsc.data.loading.sending import pack, unpack
from plsc.errors import UserError

STALL_SECONDS = 600
_BATCHES_PER_WORKER = 3
_ORPHAN_CHECK_SECONDS = 0.5


class WorkerError(RuntimeError):
    """A data worker died or stopped answering."""


class InProcess:
    """`WorkerPool` without workers: a batch is made when it is taken."""

    capacity = 1

    def __init__(self, maker: BatchMaker, out: np.ndarray) -> None:
        self._maker = maker
        self._pixels = out

    def submit(self, epoch: int, start: int) -> None:
        self._request = (epoch, start)

    def take(self) -> tuple[np.ndarray, Outcome]:
        return self._pixels, self._maker.make(*self._request, self._pixels)

    def discard(self) -> None:
        pass

    def kill(self) -> None:
        pass

    def close(self) -> None:
        pass


class WorkerPool:
    """Hands requests to the workers in turn, at most `capacity` at once, and returns results in order."""

    def __init__(self, maker: BatchMaker, like: np.ndarray, count: int) -> None:
        self.capacity = count * _BATCHES_PER_WORKER
        self._workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
        self._busy_slots: deque[int] = deque()
        self._next_slot = 0
        self.close = weakref.finalize(self, _stop, self._workers, os.getpid())
        with _unnamed_file() as shared, ExitStack() as mapped_files:
            slots = ((self.capacity, *like.shape), like.dtype)
            shared.seek(self.capacity * like.nbytes)
            setup, descriptors = pack((maker, slots), shared, mapped_files)
            setup_offset = shared.tell()
            shared.write(setup)
            shared.flush()
            self._slots: np.ndarray = np.ndarray(*slots, mmap.mmap(shared.fileno(), 0))
            for _ in range(count):
                self._workers.append(_start(shared.fileno(), setup_offset, descriptors))

    def submit(self, epoch: int, start: int) -> None:
        slot = self._next_slot
        self._next_slot = (self._next_slot + 1) % self.capacity
        self._busy_slots.append(slot)
        with suppress(OSError):  # `take` reports a dead worker.
            self._workers[slot % len(self._workers)][1].send((slot, epoch, start))

    def take(self) -> tuple[np.ndarray, Outcome]:
        """The oldest request's result. Its pixels are valid until the next `submit`."""
        slot, reply = self._receive()
        if isinstance(reply, UserError):
            raise reply
        return self._slots[slot], reply

    def discard(self) -> None:
        while self._busy_slots:
            self._receive()

    def kill(self) -> None:
        """From any thread. A `take` that waits then raises."""
        for process, _ in self._workers:
            process.kill()

    def _receive(self) -> tuple[int, Outcome | UserError]:
        slot = self._busy_slots[0]
        process, connection = self._workers[slot % len(self._workers)]
        try:
            if not connection.poll(STALL_SECONDS):
                raise WorkerError(
                    f"data worker {process.pid} made no batch in {STALL_SECONDS} s; check the storage"
                )
            reply = connection.recv()
        except (EOFError, OSError):
            cause = launcher.how_it_ended(process.wait())
            raise WorkerError(f"data worker {process.pid} {cause}") from None
        return self._busy_slots.popleft(), reply


def _unnamed_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):  # Unlike /dev/shm, not capped at 64 MiB in a container.
        return open(os.memfd_create("plsc-data"), "w+b")
    return tempfile.TemporaryFile()


def _start(shared: int, setup_offset: int, mapped: list[int]) -> tuple["subprocess.Popen[bytes]", Connection]:
    ours, theirs = Pipe()
    arguments = (os.getpid(), theirs.fileno(), shared, setup_offset)
    command = [sys.executable, "-c", f"from plsc.data.loading.workers import serve; serve{arguments}"]
    environment = {**launcher.child_environment(), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    # The rank decides when to stop. A worker inherits this mask, so these signals never reach it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        with theirs:
            descriptors = (theirs.fileno(), shared, *mapped)
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, pass_fds=descriptors
            )
            return process, ours
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _stop(workers: list[tuple["subprocess.Popen[bytes]", Connection]], owner: int) -> None:
    if os.getpid() != owner:  # A fork of the rank is ending.
        return
    for process, connection in workers:
        process.kill()
        connection.close()
    for process, _ in workers:
        with suppress(subprocess.TimeoutExpired):  # Stuck in a read from storage that has gone away.
            process.wait(timeout=5)


def serve(parent: int, channel: int, shared_file: int, setup_offset: int) -> None:
    """The main loop of a worker."""
    threading.Thread(target=_exit_when_orphaned, args=(parent,), daemon=True).start()
    cv2.setNumThreads(0)
    with Connection(channel) as connection, suppress(EOFError, ConnectionError):
        maker = None
        while True:
            slot, epoch, start = connection.recv()
            try:
                if maker is None:
                    maker, like = unpack(shared_file, setup_offset)
                    slots: np.ndarray = np.ndarray(like[0], like[1], mmap.mmap(shared_file, 0))
                connection.send(maker.make(epoch, start, slots[slot]))
            except UserError as error:
                connection.send(error)


def _exit_when_orphaned(parent: int) -> None:
    """A closed connection is not enough: the worker may be busy, or a fork of the rank may hold it open."""
    while os.getppid() == parent:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    os._exit(0)
