"""Paddle's launcher: what it tells a rank, and how to start it on this host. Imports no Paddle."""

import os
import socket
import sys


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


def child_environment() -> dict[str, str]:
    """For a new interpreter that imports what this one does, and belongs to no job."""
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("PADDLE_TRAINER")},
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONSAFEPATH": "1",
    }
