"""What `kernels: auto`, `native` and `graph` come to on this machine."""

import logging
from pathlib import Path

from plsc.distributed import job
from plsc.errors import UserError
from plsc.kernels import build

log = logging.getLogger("plsc")


def use_native(kernels: str) -> bool:
    """Whether to put the native operators in; if so, they are loaded."""
    if kernels == "graph" or (kernels == "auto" and job.on_gpu()):
        return False
    try:
        build.load([Path(__file__).parent / "head/operators.cc"])
    except build.KernelsUnavailable as error:
        if kernels == "native":
            raise UserError(
                f"kernels: native cannot be built ({error}); install g++ or use kernels: graph"
            ) from error
        log.warning("native kernels are unavailable (%s); using Paddle's stock ops, which are slower", error)
        return False
    return True
