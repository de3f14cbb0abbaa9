"""What `kernels: auto`, `native` and `graph` come to on this machine."""

import contextlib
import functools
import logging
from collections.abc import Iterator

from plsc.distributed import job
from plsc.errors import UserError
from plsc.kernels import build

log = logging.getLogger("plsc")

_on_trial = False


def use_native(kernels: str) -> bool:
    """Whether to put the native operators in; if so, they are loaded. Call it on every rank."""
    if kernels == "graph" or (kernels == "auto" and job.on_gpu()):
        return False
    try:
        if job.on_gpu():
            build.load_cuda(build.KERNELS / "cuda/operators.cu")
        else:
            build.load([build.KERNELS / "head/operators.cc"])
    except build.KernelsUnavailable as error:
        if kernels == "native":
            compiler = "the CUDA toolkit (nvcc)" if job.on_gpu() else "g++"
            raise UserError(
                f"kernels: native cannot be built ({error}); install {compiler} or use kernels: graph"
            ) from error
        log.warning("native kernels are unavailable (%s); using Paddle's stock ops, which are slower", error)
        return False
    if job.on_gpu() and not _on_trial:
        _require_agreement()
    return True


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Programs built inside get the CUDA kernels unchecked, in order to check them."""
    global _on_trial
    _on_trial = True
    try:
        yield
    finally:
        _on_trial = False


@functools.cache
def _require_agreement() -> None:
    """The CUDA kernels have not yet passed inside Paddle on real hardware, so each job tries them first."""
    from plsc.check.running import verdicts  # it builds programs, so it stands above this module

    with on_trial():
        failed = next((verdict for verdict in verdicts("native", quick=True) if not verdict.passed), None)
    if failed:
        raise UserError(f"the CUDA kernels disagree with the reference ({failed}); use kernels: graph")
    if job.rank() == 0:
        log.info("the CUDA kernels agree with the float64 reference on this GPU")
