"""Partial FC heads in PyTorch, written by us from the published algorithms, and the bare matrix products.

An et al., "Partial FC" (2020), and "Killing Two Birds with One Stone" (CVPR 2022). Only PyTorch is imported.
Each function sets its tensors up and returns one training step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.optim.adamw import adamw as fused_adamw

LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 0.1, 0.9, 5e-4
ADAMW_RATE, ADAMW_DECAY = 1e-3, 0.1
MARGIN, SCALE = 0.5, 64.0

Step = Callable[[], None]


def rows(
    classes: int, dim: int, batch: int, sample: int, device: str = "cpu", compiled: bool = False
) -> Step:
    """Gather the sampled rows and their momentum, update them, and scatter them back."""
    head, features = RowsHead(classes, dim, sample, device, compiled), _features(batch, dim, device)
    return lambda: head.step(features, _labels(classes, batch, device))


def compiled(classes: int, dim: int, batch: int, sample: int) -> Step:
    """The same, with `torch.compile` on the loss and on the update."""
    return rows(classes, dim, batch, sample, compiled=True)


class RowsHead:
    def __init__(
        self, classes: int, dim: int, sample: int, device: str = "cpu", compiled: bool = False
    ) -> None:
        self._centers, self._sample = _centers(classes, dim, device), sample
        self._momentum = torch.zeros_like(self._centers)
        self._loss = torch.compile(_loss) if compiled else _loss
        self._update = torch.compile(_momentum_step) if compiled else _momentum_step

    def step(self, features: torch.Tensor, labels: torch.Tensor) -> None:
        index, target = draw(len(self._centers), labels, self._sample)
        sampled = self._centers[index].requires_grad_()
        self._loss(features, sampled, target).backward()
        with torch.no_grad():
            self._update(self._centers, self._momentum, index, sampled.detach(), sampled.grad)


def adamw(classes: int, dim: int, batch: int, sample: int, device: str = "cpu") -> Step:
    """Gather the sampled rows and their moments, step the fused AdamW on them, and scatter them back."""
    centers, features = _centers(classes, dim, device), _features(batch, dim, device)
    tables, steps = (
        (centers, torch.zeros_like(centers), torch.zeros_like(centers)),
        torch.zeros((), device=device),
    )
    settings = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}

    def step() -> None:
        index, target = draw(classes, _labels(classes, batch, device), sample)
        sampled, first, second = (table[index] for table in tables)
        _loss(features, sampled.requires_grad_(), target).backward()
        with torch.no_grad():
            state: tuple[Any, ...] = [sampled], [sampled.grad], [first], [second], [], [steps]
            fused_adamw(*state, lr=ADAMW_RATE, weight_decay=ADAMW_DECAY, **settings)
            for table, values in zip(tables, (sampled, first, second), strict=True):
                table[index] = values

    return step


def dense(classes: int, dim: int, batch: int, sample: int, device: str = "cpu") -> Step:
    """Index a full parameter and step SGD over all of it, as arcface_torch does."""
    centers, features = _centers(classes, dim, device), _features(batch, dim, device)
    optimizer = torch.optim.SGD(
        [centers.requires_grad_()], LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY
    )

    def step() -> None:
        index, target = draw(classes, _labels(classes, batch, device), sample)
        optimizer.zero_grad()
        _loss(features, centers[index], target).backward()
        optimizer.step()

    return step


def floor(
    classes: int, dim: int, batch: int, sample: int, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> Step:
    """The step's three matrix products alone, into memory that is already there."""
    sampled, features = (_centers(count, dim, device).to(dtype) for count in (sample, batch))
    logits = torch.empty(batch, sample, device=device, dtype=dtype)
    by_features, by_rows = torch.empty_like(features), torch.empty_like(sampled)

    def step() -> None:
        torch.matmul(features, sampled.T, out=logits)
        torch.matmul(logits, sampled, out=by_features)
        torch.matmul(logits.T, features, out=by_rows)

    return step


def traffic(classes: int, dim: int, batch: int, sample: int) -> Step:
    """Read and write as many bytes as the sampled rows and their momentum hold, once and in order."""
    memory = torch.ones(2 * sample, dim)

    def step() -> None:
        memory.neg_()

    return step


def _centers(classes: int, dim: int, device: str) -> torch.Tensor:
    return torch.empty(classes, dim, device=device).uniform_(-0.017, 0.017)


def _features(batch: int, dim: int, device: str) -> torch.Tensor:
    return torch.randn(batch, dim, device=device, requires_grad=True)


def _labels(classes: int, batch: int, device: str) -> torch.Tensor:
    return torch.randint(classes, (batch,), device=device)


def _momentum_step(
    centers: torch.Tensor,
    momentum: torch.Tensor,
    index: torch.Tensor,
    sampled: torch.Tensor,
    gradient: torch.Tensor,
) -> None:
    velocity = momentum[index].mul_(MOMENTUM).add_(gradient).add_(sampled, alpha=WEIGHT_DECAY)
    centers[index] = sampled.add_(velocity, alpha=-LEARNING_RATE)
    momentum[index] = velocity


def draw(classes: int, labels: torch.Tensor, sample: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The classes with the highest random scores, the positives on top."""
    scores = torch.rand(classes, device=labels.device)
    scores[labels] = 2
    index = scores.topk(sample, sorted=False).indices.sort().values
    return index, torch.searchsorted(index, labels)


def _loss(features: torch.Tensor, sampled: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    cosines = functional.linear(functional.normalize(features), functional.normalize(sampled)).float()
    images = torch.arange(len(target), device=target.device)
    cosines[images, target] = torch.cos(cosines[images, target].clamp(-0.99999, 0.99999).acos() + MARGIN)
    return functional.cross_entropy(cosines * SCALE, target)
