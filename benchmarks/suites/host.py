"""What a step of a GPU recipe costs the host.

The step runs at its real shapes on the simulated GPU, with the kernels left out. That leaves the time of
Python and of Paddle's executor. It is one rank with an eighth of the classes, so there are no exchanges.
"""

from collections.abc import Iterator
from functools import partial

import plsc
from benchmarks.harness import Case, Contender
from plsc.timing.clock import median_seconds

# The host's microseconds for a call, as measured beside an H100. Paddle's convolution also transposes its
# filter, once forward and twice backward.
LAUNCH = 3.2
CUDNN = {
    "conv2d": 61 + LAUNCH,
    "conv2d_grad": 54 + 45 + 2 * LAUNCH,
    # These two were not measured, and are counted like a convolution.
    "batch_norm": 61,
    "batch_norm_grad": 61,
}


def simulated_gpu() -> dict[str, str]:
    from tests.gpu.stand_in.building import with_stand_in

    return with_stand_in() | {"FLAGS_use_system_allocator": "0"}  # Memory is pooled, as on a real GPU.


def step_seconds(recipe: str, with_calls: bool) -> float:
    plsc.init("gpu")
    from plsc import device
    from plsc.trials import record
    from tests.gpu.on_stand_in.steps import blank_batch, recipe_model

    record.failure = lambda family: None  # No kernel runs, so none needs a trial.
    card = device.current()
    card.has_fused_attention = False
    card.watches_memory = False
    with card.leaving_out_kernels():
        card.take_log()  # While the card logs, it computes small tensors, such as the constants.
        model, settings = recipe_model(recipe)
        batch = blank_batch(settings)

        def step() -> None:
            for part in range(settings.accumulate_steps):
                model.start(0, part, batch)
            for _ in range(settings.accumulate_steps):
                model.outcome()

        step()
        card.take_log()
        step()
        calls = [
            each.name.split()[0] for each in card.take_log() if each.kind in ("kernel", "upload", "download")
        ]
        card.stop_log()
        seconds = median_seconds(step, 1)
    if with_calls:
        seconds += sum(CUDNN.get(name, LAUNCH) for name in calls) / 1e6
    return seconds


def cases() -> Iterator[Case]:
    columns = {"Python and the executor": False, "With cuDNN's calls and the launches": True}
    for recipe in ("ms1mv3_r50", "webface42m_r100", "webface42m_vit_b"):
        contenders = [
            Contender(name, "ours", partial(step_seconds, recipe, with_calls), variables=simulated_gpu)
            for name, with_calls in columns.items()
        ]
        yield Case(f"`{recipe}`", contenders)
