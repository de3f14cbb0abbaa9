"""The trainer's own program on a small network: images, convolutions, mixed precision and the update."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import paddle
from paddle import nn

from plsc import device, scope
from plsc.backbones.blocks import ConvBackbone, ConvNorm
from plsc.checkpoint.manifest import Progress
from plsc.data import GeneratedIdentities, Loader
from plsc.distributed import job
from plsc.settings import Settings
from plsc.training.program import TrainingProgram
from plsc.training.schedule import Schedule
from plsc.trials.cases import LOW_PRECISION_TOLERANCE
from plsc.trials.running import Verdict, exacting

_STEPS = 4
_SIDE = 16
_CHANNELS = 16
_FROZEN_TOLERANCE = 1e-2  # A step moves a scale by little more than a thousand of float32's roundings.


class _Residual(nn.Layer):
    def __init__(self, data_format: str) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2D(_CHANNELS, data_format=data_format)
        self.branch = ConvNorm(_CHANNELS, _CHANNELS, 3, data_format)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.branch(self.norm(x)) + x


class Network(ConvBackbone):
    """One of each kind of layer that the built-in convolutional networks have."""

    def __init__(self, embedding_size: int, image_size: int, data_format: str) -> None:
        body = [
            ConvNorm(3, _CHANNELS, 3, data_format, stride=2),
            nn.PReLU(_CHANNELS, data_format=data_format),
            ConvNorm(_CHANNELS, _CHANNELS, 3, data_format, groups=_CHANNELS),
            nn.ReLU(),
            _Residual(data_format),
            nn.MaxPool2D(2, data_format=data_format),
        ]
        super().__init__(body, _CHANNELS * ((image_size + 1) // 4) ** 2, embedding_size, 0.0, data_format)


def verdicts(kernels: str) -> Iterator[Verdict]:
    """The losses in each half type, against those of the built-in ops in float32. Call it on every rank."""
    expected = _train(_STEPS, kernels="graph", fp16=False).losses
    for dtype in device.current().half_types:
        errors = abs(_train(_STEPS, kernels=kernels, amp_dtype=dtype).losses / expected - 1)
        yield Verdict.of_all_ranks(f"{_STEPS} steps in {dtype}", list(errors), LOW_PRECISION_TOLERANCE)


def frozen_prefix(kernels: str) -> Iterator[Verdict]:
    """A batch norm must learn the same whether or not the layers before it are trained."""
    plain = {"kernels": kernels, "fp16": False, "backbone_grad_clip": None, "weight_decay": 0}
    # The first norm is frozen in both, so that their forward passes are the same.
    expected = _train(1, **plain, freeze_layers=["body.0.norm"]).second_scale - 1
    found = _train(1, **plain, freeze_layers=["body.0", "body.1", "body.2.conv"]).second_scale - 1
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    yield Verdict.of_all_ranks("a batch norm behind frozen layers", [float(error)], _FROZEN_TOLERANCE)


class _Trained(NamedTuple):
    losses: np.ndarray
    second_scale: np.ndarray  # of the second batch norm, which starts at 1


def _train(steps: int, **choices: object) -> _Trained:
    ranks = job.world_size()
    data = GeneratedIdentities(40 * ranks**2)
    settings = Settings.model_validate(
        {
            "backbone": f"{__name__}:Network",
            "embedding_size": 16,
            "image_size": _SIDE,
            "batch_size": 16,
            "loss": "CosFace",
            "scale": 8,
            "sample_ratio": 0.5,
            "backbone_grad_clip": 5,
            "warmup_num": 0,
            **choices,
        }
    )
    with (
        exacting(),
        paddle.static.scope_guard(paddle.static.Scope()),
        Loader(data, settings.batch_size, job.rank(), ranks, image_size=_SIDE) as loader,
    ):
        model = TrainingProgram(settings, data.num_classes, Schedule(settings, ranks, len(data), Progress()))
        batches = loader.batches(raw=True)
        model.batch.put(next(batches))
        outcomes = [model.run(step, 0, next(batches)) for step in range(steps)]
        losses = np.array([np.inf if outcome.skipped else outcome.loss for outcome in outcomes])
        return _Trained(losses, scope.read(model.backbone_variables["body.2.norm.weight"]))
