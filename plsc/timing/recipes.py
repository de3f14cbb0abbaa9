"""A recipe's whole training step on generated data, on the device that training would take."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

import plsc
from passes import ir
from plsc import device
from plsc.checkpoint.manifest import Progress
from plsc.data import Batch
from plsc.declarations.values import sides
from plsc.distributed import job
from plsc.settings import Settings, load_settings
from plsc.training.model import Model
from plsc.training.schedule import Schedule

Timer = Callable[[Callable[[], Any]], dict[str, Any]]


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
    random, steps, between = np.random.default_rng(job.rank()), itertools.count(), list[float]()
    classes = settings.num_classes or 0
    pixels = random.integers(256, size=(settings.batch_size, *sides(settings.image_size), 3), dtype=np.uint8)

    def batch() -> Batch:
        labels = random.integers(classes, size=len(pixels))
        return Batch(pixels, labels, labels, 0, 0)

    def update() -> None:
        step, start = next(steps), time.perf_counter()
        with ir.time_in_ops() as in_ops:
            outcomes = [model.run(step, part, batch(), 0) for part in range(settings.accumulate_steps)]
        between.append(time.perf_counter() - start - sum(in_ops))
        skipped.append(outcomes[-1].skipped)

    # With a rate of 0 and no loss scale to speak of, noise cannot make a step overflow and skip its update.
    still = settings.model_copy(update={"lr": 0.0, "init_loss_scaling": 1.0})
    skipped: list[bool] = []
    with paddle.static.scope_guard(paddle.static.Scope()):
        model = Model(still, classes, Schedule(still, job.world_size(), 10**9, Progress()))
        model.batch.put(batch())
        timed = timer(update)
    if any(skipped):
        raise RuntimeError("a step was not finite, so its update was skipped")
    return {**timed, "host_seconds": float(np.median(between[-timed["steps"] :])), "note": _note(model)}


def _note(model: Model) -> str:
    assert model.plan
    return "; ".join(fallback.reason for fallback in model.plan.fallbacks if fallback.warns)
