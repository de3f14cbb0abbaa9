"""A recipe's whole training step on generated data, on the device that training would take."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import paddle

import plsc
from plsc import device
from plsc.checkpoint.manifest import Progress
from plsc.data import Batch
from plsc.distributed import job
from plsc.errors import UserError
from plsc.settings import Settings, load_settings
from plsc.settings.values import sides
from plsc.timing.clock import median_seconds, seconds_of
from plsc.timing.report import Result
from plsc.training.program import TrainingProgram
from plsc.training.schedule import Schedule

GPU_RECIPES = ("ms1mv3_r50", "ms1mv2_r100", "glint360k_r100", "webface42m_r100", "webface42m_vit_b")
_HOST_STEPS = 5


class OneProduct(paddle.nn.Sequential):
    """The least backbone, with which a step is the head's."""

    def __init__(self, embedding_size: int, image_size: int) -> None:
        super().__init__(paddle.nn.Flatten(), paddle.nn.Linear(3 * image_size**2, embedding_size))


def time_recipe(recipe: str, flags: dict[str, str], seconds: float) -> Result:
    """Time one update of the recipe with `flags`, and then of its head alone. Call it on every rank."""
    try:
        settings = load_settings(recipe, flags)
        plsc.init(settings.device, side_streams=settings.side_streams)
        whole = _time(recipe, settings, seconds)
    except UserError as error:  # such as a recipe that does not fit in memory
        return Result(recipe, note=str(error))
    peak = _largest(device.current().peak_bytes())
    least = {"backbone": f"{__name__}:OneProduct", "image_size": 4, "dropout": 0.0, "freeze_layers": []}
    head = _time(recipe, settings.model_copy(update=least), seconds)
    return replace(whole, peak_bytes=int(peak), head_seconds=head.seconds or 0)


def _largest(own: float) -> float:
    return max(job.all_gather_json(own))


def _time(name: str, settings: Settings, seconds: float) -> Result:
    random = np.random.default_rng(job.rank())
    steps = itertools.count()
    classes = settings.num_classes or 0
    pixels = random.integers(256, size=(settings.batch_size, *sides(settings.image_size), 3), dtype=np.uint8)

    def batch() -> Batch:
        labels = random.integers(classes, size=len(pixels))
        return Batch(pixels, labels, labels, 0, 0)

    parts = range(settings.accumulate_steps)
    started = 0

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
        spent = 0.0
        for part in parts:
            spent += seconds_of(partial(model.start, 0, part, batch()))
            model.outcome()
        return spent

    # With a rate of 0 and no loss scale to speak of, noise cannot make a step overflow and skip its update.
    still = settings.model_copy(update={"lr": 0.0, "init_loss_scaling": 1.0})
    skipped: list[bool] = []
    with paddle.static.scope_guard(paddle.static.Scope()):
        model = TrainingProgram(still, classes, Schedule(still, job.world_size(), 10**9, Progress()))
        model.batch.put(batch())
        step_seconds = median_seconds(update, seconds, _largest)
        while started:
            finish()
        host = 0.0
        if model.lead and model.plan and not model.plan.waits_for:
            host = _largest(float(np.median([host_seconds() for _ in range(_HOST_STEPS)])))
    if any(skipped):
        raise RuntimeError("a step was not finite, so its update was skipped")
    images = settings.batch_size * settings.accumulate_steps * job.world_size()
    return Result(name, step_seconds, host, images=images, backbone=settings.backbone, note=_note(model))


def _note(model: TrainingProgram) -> str:
    assert model.plan
    notes = [fallback.reason for fallback in model.plan.fallbacks if fallback.warns]
    if device.current().pays_for_launches and (model.plan.waits_for or not model.lead):
        notes.append("the host waits for the GPU in every step, so both are the limit in turn")
    return "; ".join(notes)
