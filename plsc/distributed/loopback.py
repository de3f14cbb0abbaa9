"""A job whose master address is on the loopback interface accepts connections from this host only."""

import logging
import os
import socket

import psutil
from paddle.base import core

from plsc import launcher

log = logging.getLogger(__name__)


def keep_job_on_it() -> None:
    """Call before the ranks meet."""
    master = os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS", "")
    if not master.startswith(("127.", "localhost:")):
        return
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    if launcher.rank() > 0:
        return
    # Paddle's store listens on every address, so it is created here and bound to loopback.
    # Told that there is one rank, it returns without waiting for the others.
    before = _listening()
    ranks = os.environ["PADDLE_TRAINERS_NUM"]
    os.environ["PADDLE_TRAINERS_NUM"] = "1"
    try:
        core.create_or_get_global_tcp_store()
    finally:
        os.environ["PADDLE_TRAINERS_NUM"] = ranks
    for descriptor in _listening() - before:
        with socket.socket(fileno=os.dup(descriptor)) as store:
            try:
                store.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            except OSError as error:  # Before Linux 5.7, only root may do this.
                log.warning(f"port {store.getsockname()[1]} stays open to other hosts: {error.strerror}")


def _listening() -> set[int]:
    return {each.fd for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN}
