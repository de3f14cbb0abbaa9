"""Partial FC heads in PyTorch, written by us from the published algorithms, and the bare matrix products.

An et al., "Partial FC" (2020), and "Killing Two Birds with One Stone" (CVPR 2022). Only PyTorch is imported.
Each function sets its tensors up and returns one training step.
"""

from collections.abc import Callable

import torch
from torch.nn import functional

LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 0.1, 0.9, 5e-4
MARGIN, SCALE = 0.5, 64.0

Step = Callable[[], None]


def rows(classes: int, dim: int, batch: int, sample: int, device: str = "cpu") -> Step:
    """Gather the sampled rows and their momentum, update them, and scatter them back."""
    centers, features = _tensors(classes, dim, batch, device)
    momentum = torch.zeros_like(centers)

    def step() -> None:
        index, target = _draw(classes, batch, sample, device)
        sampled, velocity = centers[index].requires_grad_(), momentum[index]
        _loss(features, sampled, target).backward()
        with torch.no_grad():
            velocity.mul_(MOMENTUM).add_(sampled.grad).add_(sampled, alpha=WEIGHT_DECAY)
            centers[index] = sampled.add_(velocity, alpha=-LEARNING_RATE)
            momentum[index] = velocity

    return step


def dense(classes: int, dim: int, batch: int, sample: int, device: str = "cpu") -> Step:
    """Index a full parameter and step SGD over all of it, as arcface_torch does."""
    centers, features = _tensors(classes, dim, batch, device)
    optimizer = torch.optim.SGD(
        [centers.requires_grad_()], LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY
    )

    def step() -> None:
        index, target = _draw(classes, batch, sample, device)
        optimizer.zero_grad()
        _loss(features, centers[index], target).backward()
        optimizer.step()

    return step


def floor(
    classes: int, dim: int, batch: int, sample: int, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> Step:
    """The step's three matrix products alone, into memory that is already there."""
    sampled, features = (tensor.detach().to(dtype) for tensor in _tensors(sample, dim, batch, device))
    logits = torch.empty(batch, sample, device=device, dtype=dtype)
    by_features, by_rows = torch.empty_like(features), torch.empty_like(sampled)

    def step() -> None:
        torch.matmul(features, sampled.T, out=logits)
        torch.matmul(logits, sampled, out=by_features)
        torch.matmul(logits.T, features, out=by_rows)

    return step


def _tensors(classes: int, dim: int, batch: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    centers = torch.empty(classes, dim, device=device).uniform_(-0.017, 0.017)
    return centers, torch.randn(batch, dim, device=device, requires_grad=True)


def _draw(classes: int, batch: int, sample: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Fresh labels; the classes with the highest random scores, the positives on top."""
    labels = torch.randint(classes, (batch,), device=device)
    scores = torch.rand(classes, device=device)
    scores[labels] = 2
    index = scores.topk(sample, sorted=False).indices.sort().values
    return index, torch.searchsorted(index, labels)


def _loss(features: torch.Tensor, sampled: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    features.grad = None
    cosines = functional.linear(functional.normalize(features), functional.normalize(sampled)).float()
    images = torch.arange(len(target), device=target.device)
    cosines[images, target] = torch.cos(cosines[images, target].clamp(-0.99999, 0.99999).acos() + MARGIN)
    return functional.cross_entropy(cosines * SCALE, target)
