"""Whole training steps, from the stored images to the update, through `plsc.train` and in PyTorch."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import plsc
from benchmarks import inputs
from benchmarks.harness import Case, Contender, ours, peer
from plsc import launcher
from plsc.settings import load_settings
from plsc.settings.values import sides

INTERVALS = 6  # The first two are the warm-up.
RESNET = "hf:timm/resnet18.a1_in1k"
DINO = "hf:facebook/dinov2-small"


@dataclass(frozen=True)
class Training:
    recipe: str | None
    data: Callable[[], Path]
    settings: dict[str, Any]
    interval: int  # in steps

    def flags(self) -> dict[str, str]:
        settings = {
            **self.settings,
            "data_dir": self.data(),
            "train_num": f"{INTERVALS * self.interval} steps",
            "warmup_num": 0,
            "log_interval_step": self.interval,
            "num_workers": 0,
            "fp16": False,
            "val_targets": [],
        }
        return {name: str(value) for name, value in settings.items()}

    def step_seconds(self, interval_ends: list[float]) -> float:
        return float(np.median(np.diff(interval_ends[1:]))) / self.interval


def in_plsc(training: Training) -> float:
    flags = training.flags()
    flags["batch_size"] = str(training.settings["batch_size"] // launcher.ranks())
    ends: list[float] = []
    plsc.train(training.recipe, **flags, output="run", on_log=lambda _: ends.append(time.perf_counter()))
    return training.step_seconds(ends) if launcher.rank() == 0 else 0.0


def in_pytorch(training: Training, form: str) -> float:
    from benchmarks.baseline import networks
    from benchmarks.baseline.head import random_centers
    from benchmarks.baseline.training import steps

    settings = load_settings(training.recipe, training.flags())
    height, width = sides(settings.image_size)
    if settings.pretrained:
        from benchmarks.baseline.published import load_network

        network = load_network(str(settings.pretrained))
    elif settings.backbone == "GlyphNet":
        network = networks.GlyphNet(settings.embedding_size, height, width)
    else:
        network = networks.IResNet((2, 2, 2, 2), 64, height)
    centers = random_centers(settings.num_classes, settings.embedding_size)
    ends = [time.perf_counter() for _ in steps(settings, form, network, centers)]
    return training.step_seconds(ends[training.interval - 1 :: training.interval])


def cases() -> Iterator[Case]:
    photos = partial(inputs.photos, 1000)
    words = {"num_classes": 1_007_874, "batch_size": 256}
    glyphs = {"num_classes": 36_927, "batch_size": 128, "center_init": "random"}
    few = {"num_classes": 100, "sample_ratio": 1, "batch_size": 16, "center_init": "random"}
    few |= {"loss": "CosFace", "margin3": 0.3, "scale": 32}
    faces = {**few, "backbone": "FresResNet18", "image_size": 64, "num_classes": 100_000, "sample_ratio": 0.1}
    resnet = {**few, "pretrained": RESNET, "image_size": 224, "embedding_size": 512}
    dino = {
        **few,
        "pretrained": DINO,
        "image_size": 112,
        "embedding_size": 384,
        "optimizer": "adamw",
        "lr": 1e-4,
    }
    trainings = {
        "`words`: 1,007,874 classes, batch 256": Training(
            "words", partial(inputs.rendered, 20_000, 16, 4), words, 6
        ),
        "`glyphs`: 36,927 classes, batch 128": Training(
            "glyphs", partial(inputs.rendered, 20_000, 32, 1), glyphs, 10
        ),
        "IResNet-18, 64 pixels, 100,000 classes, batch 16": Training(None, photos, faces, 1),
        "timm's ResNet-18, 224 pixels, 100 classes, batch 16": Training(None, photos, resnet, 1),
        "DINOv2-small, 112 pixels, 100 classes, batch 16, AdamW": Training(None, photos, dino, 1),
    }
    for name, training in trainings.items():
        contenders = [
            ours(in_plsc, training),
            peer("PyTorch, compiled", in_pytorch, training, "compiled"),
            peer("PyTorch, dense", in_pytorch, training, "dense"),
        ]
        if training.recipe == "words":
            contenders.insert(1, Contender("plsc, two ranks", "variant", partial(in_plsc, training), ranks=2))
        yield Case(name, contenders)
