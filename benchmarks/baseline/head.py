"""Partial FC in PyTorch, on a CPU or a GPU. Only PyTorch is imported.

It follows An et al., "Partial FC" (2020), and "Killing Two Birds with One Stone" (CVPR 2022).
tests/benchmarks/test_baseline.py shows that both heads give the trainer's numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Compiler = Callable[[Callable], Callable]


@dataclass(frozen=True)
class HeadSettings:
    sample_ratio: float = 0.1
    angle_margin: float = 0.5
    cosine_margin: float = 0.0
    scale: float = 64.0
    optimizer: str = "momentum"  # or "adamw"
    rate: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 5e-4
    half_products: bool = False


def random_centers(classes: int, dim: int, device: str = "cpu") -> Tensor:
    return torch.empty(classes, dim, device=device).uniform_(-0.017, 0.017)


def draw(classes: int, labels: Tensor, ratio: float) -> Tensor:
    """The sampled classes, ascending: those with the highest random scores, with the labels on top."""
    if ratio == 1:
        return torch.arange(classes, device=labels.device)
    # A CUDA graph can hold `scatter_`, but not the assignment of a number from the host.
    scores = torch.rand(classes, device=labels.device).scatter_(0, labels, 2.0)
    return scores.topk(int(classes * ratio), sorted=False).indices.sort().values


def margin_loss(features: Tensor, rows: Tensor, targets: Tensor, settings: HeadSettings) -> Tensor:
    cosines = functional.linear(functional.normalize(features), functional.normalize(rows)).float()
    images = torch.arange(len(targets), device=targets.device)
    own = cosines[images, targets]
    if settings.angle_margin:
        own = torch.cos(own.clamp(-0.99999, 0.99999).acos() + settings.angle_margin)
    cosines[images, targets] = own - settings.cosine_margin
    return functional.cross_entropy(cosines * settings.scale, targets)


def optimizer_of(parameters: list[Tensor], settings: HeadSettings, fused: bool) -> torch.optim.Optimizer:
    decay = settings.weight_decay
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(parameters, settings.rate, weight_decay=decay, fused=fused or None)
    return torch.optim.SGD(
        parameters, settings.rate, settings.momentum, weight_decay=decay, fused=fused or None
    )


def _differentiate(
    loss_of: Callable, features: Tensor, rows: Tensor, targets: Tensor, s: HeadSettings
) -> Tensor:
    with torch.autocast(features.device.type, torch.float16, s.half_products, cache_enabled=False):
        loss = loss_of(features, rows, targets, s)
    loss.backward()
    return loss.detach()


class DenseHead:
    """As in arcface_torch, the gradient and the update cover all classes. Our default has its numbers."""

    def __init__(self, centers: Tensor, settings: HeadSettings) -> None:
        self.centers = centers.requires_grad_()
        self._settings = settings
        self._optimizer = optimizer_of([self.centers], settings, fused=False)

    def set_rate(self, rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = rate

    def step(self, features: Tensor, labels: Tensor) -> Tensor:
        """Run the backward pass through `features`, update the centres, and return the loss."""
        index = draw(len(self.centers), labels, self._settings.sample_ratio)
        targets = torch.searchsorted(index, labels)
        self._optimizer.zero_grad()
        loss = _differentiate(margin_loss, features, self.centers[index], targets, self._settings)
        self._optimizer.step()
        return loss


class SampledRows:
    """An optimizer that moves only the given rows of a table."""

    def __init__(self, table: Tensor, settings: HeadSettings, compiler: Compiler) -> None:
        self._table = table
        self._settings = settings
        self.rate = torch.tensor(settings.rate, device=table.device)
        self._steps = torch.zeros((), device=table.device)
        is_adamw = settings.optimizer == "adamw"
        self._first = torch.zeros_like(table) if is_adamw or settings.momentum else None
        self._second = torch.zeros_like(table) if is_adamw else None
        self._move = compiler(self._adamw if is_adamw else self._momentum)

    @torch.no_grad()
    def step(self, index: Tensor, rows: Tensor) -> None:
        self._move(index, rows.detach(), rows.grad)

    def _momentum(self, index: Tensor, rows: Tensor, gradient: Tensor) -> None:
        velocity = gradient + self._settings.weight_decay * rows
        if self._first is not None:
            velocity = velocity + self._settings.momentum * self._first[index]
            self._first[index] = velocity
        self._table[index] = rows - self.rate * velocity

    def _adamw(self, index: Tensor, rows: Tensor, gradient: Tensor) -> None:
        steps = self._steps.add_(1)
        mean = 0.9 * self._first[index] + 0.1 * gradient
        square = 0.999 * self._second[index] + 0.001 * gradient * gradient
        move = mean / (1 - 0.9**steps) / ((square / (1 - 0.999**steps)).sqrt() + 1e-8)
        self._table[index] = rows - self.rate * (move + self._settings.weight_decay * rows)
        self._first[index] = mean
        self._second[index] = square


class SampledHead:
    """It moves only the sampled rows, like `center_update: sampled`. Its loss and update are compiled."""

    def __init__(self, centers: Tensor, settings: HeadSettings, compiler: Compiler = torch.compile) -> None:
        self.centers = centers
        self._settings = settings
        self._loss = compiler(margin_loss)
        self._optimizer = SampledRows(centers, settings, compiler)

    def set_rate(self, rate: float) -> None:
        self._optimizer.rate.fill_(rate)

    def step(self, features: Tensor, labels: Tensor) -> Tensor:
        """Run the backward pass through `features`, update the centres, and return the loss."""
        index = draw(len(self.centers), labels, self._settings.sample_ratio)
        targets = torch.searchsorted(index, labels)
        rows = self.centers[index].requires_grad_()
        loss = _differentiate(self._loss, features, rows, targets, self._settings)
        self._optimizer.step(index, rows)
        return loss
