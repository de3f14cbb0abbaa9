"""Paddle's launcher: what it tells a rank, and how to start it on this host. Imports no Paddle."""

import os
import signal
import socket
import sys
from pathlib import Path

import psutil


def ranks() -> int:
    return int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))


def rank() -> int:
    return int(os.environ.get("PADDLE_TRAINER_ID", "0"))


def ranks_on_this_host() -> int:
    return int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))


def command(ranks: int, log_dir: object) -> list[str]:
    """What goes before a script to run it on `ranks` ranks of this host, over the loopback interface."""
    if ranks == 1:
        return [sys.executable]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    where = f"--master 127.0.0.1:{port} --host 127.0.0.1 --nnodes 1 --nproc_per_node {ranks} --log_dir"
    return [sys.executable, "-m", "paddle.distributed.launch", *where.split(), str(log_dir)]


def threads_asked() -> int | None:
    """The user's OMP_NUM_THREADS.

    Importing Paddle sets it to 1 where it was unset, in the launcher too, so a 1 is the user's wish only if
    this process was started with it and not by the launcher.
    """
    asked = int(os.environ.get("OMP_NUM_THREADS", "1"))
    if asked > 1:
        return asked
    was_started_with_it = "OMP_NUM_THREADS" in psutil.Process().environ()
    return asked if was_started_with_it and ranks() == 1 else None


def default_threads() -> int:
    cores = min(psutil.cpu_count(logical=False) or 1, len(psutil.Process().cpu_affinity()))
    return threads_asked() or max(1, cores // ranks_on_this_host())


def peak_resident_bytes() -> int:
    # ru_maxrss would be wrong, because it starts from the parent's peak.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def how_it_ended(status: int) -> str:
    """The predicate of a sentence about a child process with this return code."""
    if status < 0:
        return f"was killed ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def device_number(family: str = "gpu") -> int:
    return int(os.environ.get(f"FLAGS_selected_{family}s", "0").split(",")[0])


def child_environment() -> dict[str, str]:
    """The environment for a new interpreter that imports what this one does, and belongs to no job."""
    dropped = ("PADDLE_TRAINER",) if threads_asked() else ("PADDLE_TRAINER", "OMP_NUM_THREADS")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(dropped)},
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONSAFEPATH": "1",
    }
