"""Asking the machine what the plan needs to know."""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from passes.ir import Program, Value
from plsc import device, fusion
from plsc.distributed import job
from plsc.head.options import HeadOptions
from plsc.kernels.build import KernelsUnavailable
from plsc.step.plan import Machine, backbone_families

# Says how a family failed its comparison with the built-in ops, or None. Every rank calls it.
Trial = Callable[[str], str | None]


def families_for(
    program: Program, heads: Sequence[HeadOptions], fetchable: Sequence[Value] | None
) -> set[str]:
    """The families that are wanted, that this device has, and that the program has a use for."""
    here = device.current()
    wanted = here.families & backbone_families(heads)
    useful = {"update", *fusion.useful_families(program, here, fetchable)} if wanted else set()
    families = useful & wanted
    if any("head" in head.families for head in heads):
        families.add("head")
    return families


def survey(
    families: Collection[str], trial: Trial | None = None, builds: bool = True, reserved: int = 0
) -> Machine:
    """Call it on every rank; all get the same. The `families` are loaded, if `builds`.

    `reserved` is the memory that the rest of the model will take.
    """
    here = device.current()
    own = [
        _obstacles(families, builds),
        max(here.free_bytes() - reserved - here.workspace_bytes, 0),
        here.has_bfloat16_products,
    ]
    of_ranks, free, bfloat16 = zip(*job.all_gather_json(own), strict=True)
    # Ranks with different cards may have different families. Only those that all have are taken.
    shared = frozenset(families).intersection(*of_ranks)
    obstacles = {family: why for found in reversed(of_ranks) for family, why in found.items() if why}
    obstacles |= dict.fromkeys(set().union(*of_ranks) - shared, "is not available on every rank")
    for family in sorted(shared - obstacles.keys()):
        failed = trial(family) if trial and here.needs_trial else None
        if failed:
            obstacles[family] = (
                f"did not pass its comparison with the built-in ops ({failed}); run `plsc check` to try again"
            )
    return Machine(
        holders=here.holders,
        ranks=job.world_size(),
        free_bytes=min(free),
        cosine_cache_bytes=here.cosine_cache_bytes,
        half_types=here.half_types,
        has_bfloat16_products=all(bfloat16),
        families=shared,
        obstacles=obstacles,
    )


def _obstacles(families: Collection[str], builds: bool) -> dict[str, str | None]:
    here = device.current()
    if not builds:
        return {family: _obstacle(here.compiler_version) for family in families}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        built = list(pool.map(_obstacle, [partial(here.build_kernels, family) for family in families]))
    return {
        family: obstacle or _obstacle(partial(here.load_kernels, family))
        for family, obstacle in zip(families, built, strict=True)
    }


def _obstacle(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except KernelsUnavailable as error:
        remedy = error.remedy or f"install {device.current().compiler}"
        return f"cannot be built ({error}); {remedy}"
    return None
