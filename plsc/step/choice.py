"""What `kernels: auto`, `native` and `graph` come to on this machine."""

import logging

from plsc import device
from plsc.device import trial
from plsc.distributed import job
from plsc.errors import UserError
from plsc.kernels import build

log = logging.getLogger("plsc")


def use_native(kernels: str) -> bool:
    """Whether to put the native operators in; if so, they are loaded. Call it on every rank."""
    if kernels == "graph":
        return False
    obstacle = next(filter(None, job.all_gather_json(_obstacle())), None)
    if obstacle and kernels == "native":
        raise UserError(f"kernels: native {obstacle}, or use kernels: graph")
    if obstacle and job.rank() == 0:
        log.warning("using Paddle's stock ops, which are slower, because the native head %s", obstacle)
    return not obstacle


def _obstacle() -> str | None:
    here = device.current()
    try:
        name = here.load_head()
    except build.KernelsUnavailable as error:
        return f"cannot be built ({error}); install {here.compiler}"
    if here.needs_trial and (failure := trial.failure(name)):
        return f"did not pass its comparison with the stock ops ({failure}); run `plsc check` to try again"
    return None
