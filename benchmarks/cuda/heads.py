"""Our head and the baseline's behind one function, which trains on random labels."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.baseline.head import DenseHead, HeadSettings, SampledHead
from tests.kernels.standalone.head import Head, Settings
from tests.kernels.standalone.library import Library

# It takes the features, and returns their gradient.
HeadStep = Callable[[Tensor], Tensor]


def settings_of(ratio: float, optimizer: str) -> HeadSettings:
    settings = HeadSettings(ratio, half_products=True)
    if optimizer == "adamw":
        return replace(settings, optimizer="adamw", rate=1e-3, weight_decay=0.1)
    return settings


def our_step(library: Library, classes: int, dim: int, batch: int, s: HeadSettings) -> HeadStep:
    own = Settings(classes, dim, s.sample_ratio, batch, half_products=True, optimizer=s.optimizer, lr=s.rate)
    if s.optimizer == "adamw":
        own = replace(own, l2=0, decoupled_decay=s.weight_decay)
    else:
        own = replace(own, mu=s.momentum, l2=s.weight_decay)
    head = Head(library, own)

    def step(features: Tensor) -> Tensor:
        rows = head.sample(_labels(classes, features))
        return head.step(features, rows)["by_features"]

    return step


def baseline_step(head: DenseHead | SampledHead) -> HeadStep:
    def step(features: Tensor) -> Tensor:
        features = features.detach().requires_grad_()
        head.step(features, _labels(len(head.centers), features))
        return features.grad

    return step


def _labels(classes: int, features: Tensor) -> Tensor:
    return torch.randint(classes, (len(features),), device=features.device)
