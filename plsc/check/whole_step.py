"""The trainer's own program on a small network: images, convolutions, mixed precision and the update."""

from collections.abc import Iterator

import numpy as np
import paddle
from paddle import nn

from plsc import device
from plsc.backbones.blocks import ConvBackbone, ConvNorm
from plsc.check.cases import LOW_PRECISION_TOLERANCE
from plsc.check.running import Verdict, exacting
from plsc.checkpoint.manifest import Progress
from plsc.data import GeneratedIdentities, Loader
from plsc.distributed import job
from plsc.settings import load_settings
from plsc.training.model import Model
from plsc.training.schedule import Schedule

_STEPS, _SIDE, _CHANNELS = 4, 16, 16


class Network(ConvBackbone):
    """One of each kind of layer that the built-in convolutional networks have."""

    def __init__(self, embedding_size: int, image_size: int, data_format: str) -> None:
        body = [
            ConvNorm(3, _CHANNELS, 3, data_format, stride=2),
            nn.PReLU(_CHANNELS, data_format=data_format),
            ConvNorm(_CHANNELS, _CHANNELS, 3, data_format, groups=_CHANNELS),
            nn.ReLU(),
            nn.MaxPool2D(2, data_format=data_format),
        ]
        super().__init__(body, _CHANNELS * ((image_size + 1) // 4) ** 2, embedding_size, 0.0, data_format)


def verdicts(kernels: str) -> Iterator[Verdict]:
    """The losses in each half type, against those of the stock ops in float32. Call it on every rank."""
    expected = _losses(kernels="graph", fp16=False)
    for dtype in device.current().half_types:
        errors = abs(_losses(kernels=kernels, amp_dtype=dtype) / expected - 1)
        yield Verdict.of_all_ranks(f"{_STEPS} steps in {dtype}", list(errors), LOW_PRECISION_TOLERANCE)


def _losses(**choices: object) -> np.ndarray:
    network = {"backbone": f"{__name__}:Network", "embedding_size": 16, "image_size": _SIDE, "batch_size": 16}
    head = {"loss": "CosFace", "scale": 8, "sample_ratio": 0.5, "backbone_grad_clip": 5, "warmup_num": 0}
    ranks = job.world_size()
    data = GeneratedIdentities(40 * ranks**2)
    given = {**network, **head, **choices, "use_synthetic_dataset": True, "num_classes": data.num_classes}
    settings = load_settings(None, {name: str(value) for name, value in given.items()})
    with (
        exacting(),
        paddle.static.scope_guard(paddle.static.Scope()),
        Loader(data, settings.batch_size, job.rank(), ranks, image_size=_SIDE) as loader,
    ):
        model = Model(settings, data.num_classes, Schedule(settings, ranks, len(data), Progress()))
        batches = loader.batches(raw=True)
        model.batch.put(next(batches))
        outcomes = [model.run(step, 0, next(batches), 0) for step in range(_STEPS)]
    return np.array([np.inf if outcome.skipped else outcome.loss for outcome in outcomes])
