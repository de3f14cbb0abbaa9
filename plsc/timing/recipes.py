"""A recipe's whole training step on generated data, on the device that training would take."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

import plsc
from plsc import device
from plsc.checkpoint.manifest import Progress
from plsc.data import Batch
from plsc.distributed import job
from plsc.settings import Settings, load_settings
from plsc.settings.values import sides
from plsc.training.program import TrainingProgram
from plsc.training.schedule import Schedule

Timer = Callable[[Callable[[], Any]], dict[str, Any]]
_HOST_STEPS = 5


class OneProduct(paddle.nn.Sequential):
    """The least backbone, with which a step is the head's."""

    def __init__(self, embedding_size: int, image_size: int) -> None:
        super().__init__(paddle.nn.Flatten(), paddle.nn.Linear(3 * image_size**2, embedding_size))


def figures(recipe: str, flags: dict[str, str], timer: Timer) -> dict[str, Any]:
    """Those of `Result`, for one update of the recipe with `flags`."""
    settings = load_settings(recipe, flags)
    plsc.init(settings.device, side_streams=settings.side_streams)
    whole = _time(settings, timer)
    peak = max(job.all_gather_json(device.current().peak_bytes()))
    least = {"backbone": f"{__name__}:OneProduct", "image_size": 4, "dropout": 0.0, "freeze_layers": []}
    head = _time(settings.model_copy(update=least), timer)
    images = settings.batch_size * settings.accumulate_steps * job.world_size()
    return {**whole, "peak_bytes": peak, "head_seconds": head["seconds"], "images": images}


def _time(settings: Settings, timer: Timer) -> dict[str, Any]:
    random, steps = np.random.default_rng(job.rank()), itertools.count()
    classes = settings.num_classes or 0
    pixels = random.integers(256, size=(settings.batch_size, *sides(settings.image_size), 3), dtype=np.uint8)

    def batch() -> Batch:
        labels = random.integers(classes, size=len(pixels))
        return Batch(pixels, labels, labels, 0, 0)

    parts, started = range(settings.accumulate_steps), 0

    def finish() -> None:
        nonlocal started
        started -= 1
        skipped.extend(model.outcome().skipped for _ in parts)

    def update() -> None:
        """As in training, the host runs a few steps ahead."""
        nonlocal started
        step = next(steps)
        for part in parts:
            model.start(step, part, batch())
        started += 1
        if started > model.lead:
            finish()

    def host_seconds() -> float:
        """The time to queue a step on an idle device, so that a full queue does not hold the host up."""
        seconds = 0.0
        for part in parts:
            following, start = batch(), time.perf_counter()
            model.start(0, part, following)
            seconds += time.perf_counter() - start
            model.outcome()
        return seconds

    # With a rate of 0 and no loss scale to speak of, noise cannot make a step overflow and skip its update.
    still = settings.model_copy(update={"lr": 0.0, "init_loss_scaling": 1.0})
    skipped: list[bool] = []
    with paddle.static.scope_guard(paddle.static.Scope()):
        model = TrainingProgram(still, classes, Schedule(still, job.world_size(), 10**9, Progress()))
        model.batch.put(batch())
        timed = timer(update)
        while started:
            finish()
        if model.lead and model.plan and not model.plan.waits_for:
            own = float(np.median([host_seconds() for _ in range(_HOST_STEPS)]))
            timed["host_seconds"] = max(job.all_gather_json(own))
    if any(skipped):
        raise RuntimeError("a step was not finite, so its update was skipped")
    return {**timed, "note": _note(model)}


def _note(model: TrainingProgram) -> str:
    assert model.plan
    notes = [fallback.reason for fallback in model.plan.fallbacks if fallback.warns]
    if device.current().pays_for_launches and (model.plan.waits_for or not model.lead):
        notes.append("the host waits for the GPU in every step, so both are the limit in turn")
    return "; ".join(notes)
