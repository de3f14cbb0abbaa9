"""Asking the machine what the plan needs to know."""

import socket

import paddle

from plsc import device
from plsc.device.trial import Trial
from plsc.distributed import job
from plsc.kernels import build
from plsc.step.plan import Machine


def survey(wants_native: bool, builds: bool = True, reserved: int = 0) -> Machine:
    """Call it on every rank; all get the same. Native kernels that are wanted are loaded, if `builds`.

    `reserved` is the memory that the rest of the model will take.
    """
    here = device.current()
    own = [
        wants_native and _obstacle(builds),
        max(here.free_bytes() - reserved - here.workspace_bytes, 0),
        here.has_bfloat16_products,
    ]
    obstacles, free, bfloat16 = zip(*job.all_gather_json(own), strict=True)
    obstacle = next(filter(None, obstacles), None)
    if wants_native and builds and here.needs_trial and not obstacle and (failed := failure(head_trial())):
        obstacle = (
            f"did not pass its comparison with the built-in ops ({failed}); run `plsc check` to try again"
        )
    return Machine(
        holders=here.holders,
        ranks=job.world_size(),
        free_bytes=min(free),
        cosine_cache_bytes=here.cosine_cache_bytes,
        half_types=here.half_types,
        is_asynchronous=here.is_asynchronous,
        has_native_backbone=here.has_native_backbone,
        has_bfloat16_products=all(bfloat16),
        obstacle=obstacle,
    )


def head_trial() -> Trial:
    return Trial(device.current().load_head(), "plsc.check.comparison")


def attention_trial() -> Trial:
    return Trial(f"attention-{paddle.version.commit[:12]}", "plsc.check.attention")


def failure(trial: Trial) -> str | None:
    """The first on any rank. Of the ranks with one host and one kind of card, only the first runs `trial`."""
    cards = job.all_gather_json([socket.gethostname(), device.current().description()])
    own = cards.index(cards[job.rank()]) == job.rank() and trial.failure()
    return next(filter(None, job.all_gather_json(own)), None)


def _obstacle(builds: bool) -> str | None:
    here = device.current()
    try:
        here.load_head() if builds else here.compiler_version()
    except build.KernelsUnavailable as error:
        return f"cannot be built ({error}); {error.remedy or f'install {here.compiler}'}"
    return None
