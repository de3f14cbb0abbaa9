"""Asking the machine what the plan needs to know."""

from plsc import device
from plsc.device import trial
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
    return Machine(
        holders=here.holders,
        ranks=job.world_size(),
        free_bytes=min(free),
        cosine_cache_bytes=here.cosine_cache_bytes,
        half_types=here.half_types,
        is_asynchronous=here.is_asynchronous,
        has_native_backbone=here.has_native_backbone,
        has_bfloat16_products=all(bfloat16),
        obstacle=next(filter(None, obstacles), None),
    )


def _obstacle(builds: bool) -> str | None:
    here = device.current()
    try:
        name = here.load_head() if builds else here.compiler_version()
    except build.KernelsUnavailable as error:
        remedy = (
            "set PLSC_CACHE_DIR to a folder of your own"
            if "kernel cache" in str(error)
            else f"install {here.compiler}"
        )
        return f"cannot be built ({error}); {remedy}"
    if builds and here.needs_trial and (failure := trial.failure(name)):
        return f"did not pass its comparison with the stock ops ({failure}); run `plsc check` to try again"
    return None
