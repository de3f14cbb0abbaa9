"""How long a CPU rank waits for the others in an exchange.

Paddle leaves that at gloo's 30 seconds, and has no setting for it. One slow disk would then end a job.
"""

import ctypes
import logging
from pathlib import Path

import paddle

from plsc import launcher

log = logging.getLogger(__name__)

_GLOOS_OWN_MS = 30_000
WAIT_MS = 3_600_000

_MANAGER = "_ZZN3phi11distributed18CommContextManager11GetInstanceEvE8instance"
_GET = "_ZNK3phi11distributed18CommContextManager3GetERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_GET_TIMEOUT = "_ZNK4gloo7Context10getTimeoutEv"
_SET_TIMEOUT = "_ZN4gloo7Context10setTimeoutENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"


class _String(ctypes.Structure):
    """libstdc++'s std::string."""

    _fields_ = (("text", ctypes.c_char_p), ("size", ctypes.c_size_t), ("room", ctypes.c_size_t * 2))


class _Communicator(ctypes.Structure):
    """phi/core/distributed/gloo_comm_context.h"""

    _fields_ = (
        ("methods", ctypes.c_void_p),
        ("rank", ctypes.c_int),
        ("size", ctypes.c_int),
        ("gloo", ctypes.c_void_p),
    )


def lengthen() -> int | None:
    """Call once the ranks have met. Returns the wait in milliseconds, or None if it is out of reach."""
    try:
        library = ctypes.CDLL(str(Path(paddle.__file__).with_name("libs") / "libphi_core.so"))
        manager = ctypes.c_char.in_dll(library, _MANAGER)
        get = library[_GET]
        wait = library[_GET_TIMEOUT]
        get.restype = ctypes.POINTER(_Communicator)
        wait.restype = ctypes.c_int64
        ring = get(ctypes.byref(manager), ctypes.byref(_String(b"0", 1))).contents
        context = ctypes.c_void_p(ring.gloo)
        if (ring.rank, ring.size) == (launcher.rank(), launcher.ranks()):
            if wait(context) == _GLOOS_OWN_MS:
                library[_SET_TIMEOUT](context, ctypes.c_int64(WAIT_MS))
            return wait(context)
    except (OSError, AttributeError, ValueError):
        pass
    log.warning("with this build of Paddle, the job ends if a rank keeps the others waiting for 30 s")
    return None
