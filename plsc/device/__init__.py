"""All that differs between a CPU and a GPU, in one object that `plsc.init` chooses."""

import logging
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import paddle

from plsc import launcher
from plsc.device.base import Device
from plsc.device.cpu import Cpu
from plsc.errors import UserError

__all__ = ["Device", "current", "find", "planning_for", "use"]

log = logging.getLogger("plsc")

_current: Device = Cpu()
_planned: ContextVar[Device | None] = ContextVar("planned", default=None)


def current() -> Device:
    return _planned.get() or _current


@contextmanager
def planning_for(device: Device) -> Iterator[None]:
    """Make `device` this thread's current device inside the block."""
    token = _planned.set(device)
    try:
        yield
    finally:
        _planned.reset(token)


def find(name: str) -> Device:
    """The device that `auto`, `cpu` or `gpu` means on this machine."""
    if name not in ("auto", "cpu", "gpu"):
        raise UserError(f"device must be auto, cpu or gpu, not {name!r}")
    if name == "cpu":
        return Cpu()
    # The tests name their simulated GPU here.
    gpu = pkgutil.resolve_name(os.environ.get("PLSC_GPU", "plsc.device.cuda:Cuda"))
    reason = gpu.why_absent()
    if not reason:
        return gpu()
    if name == "gpu":
        raise UserError(f"device: gpu, but {reason}")
    if paddle.is_compiled_with_cuda() and launcher.rank() == 0:
        log.warning(f"this job runs on the CPU, because {reason}. To silence this, set device: cpu")
    return Cpu()


def use(device: Device) -> None:
    global _current
    _current = device
