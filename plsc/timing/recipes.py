"""A recipe's whole training step on generated data, on the device that training would take."""

import itertools
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import paddle

import plsc
from plsc import device, launcher
from plsc.checkpoint.manifest import Progress
from plsc.data import Batch
from plsc.distributed import job
from plsc.settings import Layers
from plsc.settings.values import sides
from plsc.timing.clock import median_seconds, seconds_of
from plsc.timing.report import Result
from plsc.training.program import TrainingProgram
from plsc.training.reporting.console import Console
from plsc.training.resolving import ResolvedRun, resolve
from plsc.training.schedule import Schedule
from plsc.training.warm_start import load_backbone

GPU_RECIPES = ("ms1mv3_r50", "ms1mv2_r100", "glint360k_r100", "webface42m_r100", "webface42m_vit_b")
_HOST_STEPS = 5
_WITHOUT_A_BACKBONE = {
    "backbone": f"{__name__}:OneProduct",
    "backbone_args": {},
    "image_size": 4,
    "dropout": 0.0,
    "freeze_layers": [],
    "freeze_batch_norm": False,
}


class OneProduct(paddle.nn.Sequential):
    """The least backbone, with which a step is the head's."""

    def __init__(self, embedding_size: int, image_size: int) -> None:
        super().__init__(paddle.nn.Flatten(), paddle.nn.Linear(3 * image_size**2, embedding_size))


def time_recipe(recipe: str, layers: Layers, seconds: float, folder: Path) -> Result:
    """Time one update with the recipe's `layers`, and then of its head alone. Call it on every rank.

    The recipe means what it would mean to `plsc train` in the working folder `folder`.
    """
    os.chdir(folder)
    plsc.init(layers.settings.device, side_streams=layers.settings.side_streams)
    run = resolve(layers, None, Console(shown=False))
    whole = _time(recipe, run, seconds)
    peak = _largest(device.current().peak_bytes())
    least = run.settings.model_copy(update=_WITHOUT_A_BACKBONE)
    head = _time(recipe, replace(run, settings=least, pretrained=None, teacher=None), seconds)
    return replace(
        whole,
        peak_bytes=int(peak),
        head_seconds=head.seconds or 0,
        threads=launcher.default_threads(),
        settings=run.settings.model_dump(mode="json", include=set(run.sources)),
    )


def _largest(own: float) -> float:
    return max(job.all_gather_json(own))


def _batches(run: ResolvedRun) -> Callable[[], Batch]:
    """Noise with new labels each time, and with the teacher's targets where the step lacks them."""
    settings = run.settings
    teacher = run.teacher
    random = np.random.default_rng(job.rank())
    loaded = teacher.loaded(run.preprocessing) if teacher else run.preprocessing
    pixels = random.integers(256, size=(settings.batch_size, *sides(loaded.image_size), 3), dtype=np.uint8)
    stored = None
    embed = None
    if teacher and teacher.is_embedded_once:
        stored = random.standard_normal((len(pixels), teacher.model.embedding_size), np.float32)
    elif teacher:
        embed = teacher.targets(settings, run.dataset, lambda _: None, lambda: None)

    def batch() -> Batch:
        labels = random.integers(run.dataset.num_classes, size=len(pixels))
        made = Batch(pixels, labels, labels, 0, 0)
        return replace(made, targets=embed(made) if embed else stored)

    return batch


def _time(name: str, run: ResolvedRun, seconds: float) -> Result:
    settings = run.settings
    steps = itertools.count()
    batch = _batches(run)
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
        schedule = Schedule(still, job.world_size(), 10**9, Progress())
        model = TrainingProgram(still, run.dataset.num_classes, schedule, run.teacher)
        if run.pretrained:
            load_backbone(run.pretrained, settings, model, iter(()))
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
