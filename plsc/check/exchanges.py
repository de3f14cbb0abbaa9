"""Each collective that a step uses, on numbers whose result every rank can work out alone."""

from collections.abc import Iterator

import numpy as np
import paddle

from plsc import device
from plsc.distributed import collectives, job
from plsc.trials.running import Verdict

# Large enough that NCCL takes the route between the cards that it takes for gradients.
_ELEMENTS_PER_RANK = 1 << 18


def verdicts() -> Iterator[Verdict]:
    """Call on every rank."""
    ranks = job.world_size()
    rank = job.rank()
    offers = np.random.default_rng(0).integers(1000, size=(ranks, ranks * _ELEMENTS_PER_RANK))
    expectations = {
        "all_gather": (collectives.all_gather, offers.ravel()),
        "all_reduce": (collectives.all_sum, offers.sum(0)),
        "reduce_scatter": (collectives.sum_of_own_part, np.split(offers.sum(0), ranks)[rank]),
        "broadcast": (collectives.broadcast, offers[0]),
    }
    for name, (collective, expected) in expectations.items():
        errors = []
        for dtype in ("float32", "int64"):
            program = paddle.static.Program()
            with paddle.static.program_guard(program, paddle.static.Program()):
                result = collective(paddle.static.data("x", offers[rank].shape, dtype))
            executor = paddle.static.Executor(device.current().place)
            feed = {"x": offers[rank].astype(dtype)}
            (actual,) = executor.run(program, feed, [result], scope=paddle.static.Scope())
            errors.append(abs(actual - expected).max())
        yield Verdict.of_all_ranks(name, errors, 0)
