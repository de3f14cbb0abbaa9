"""One rank's whole head step on the CUDA kernels. PyTorch does what Paddle would between them."""

import ctypes
import math
from dataclasses import dataclass

import torch
from library import Library, Problem, Rule, StepKey, Table, Update, Upstream, address


@dataclass(frozen=True)
class Settings:
    classes: int
    dim: int
    ratio: float
    sub_centers: int = 1
    margins: tuple[float, float, float] = (1.0, 0.5, 0.0)
    scale: float = 64.0
    threshold: float = 0.0
    normalize: bool = True
    lr: float = 0.1
    mu: float = 0.9
    l2: float = 5e-4
    nesterov: bool = False
    decoupled_decay: float = 0.0
    lazy: bool = True
    sweep_period: int = 4096
    table_dtype: torch.dtype = torch.float32
    half_products: bool = False
    cache_bytes: int = 2 << 30
    chunk_logits: int | None = None


class Head:
    def __init__(self, library: Library, settings: Settings, filled_from: int = 0) -> None:
        """Rows before `filled_from` are left unwritten, and must never be used."""
        self.library, self.settings, s = library, settings, settings
        self.quota = int(s.classes * s.ratio + 1e-9)
        self.weights = self._empty(s.classes, s.sub_centers * s.dim, dtype=s.table_dtype)
        self.velocity = torch.empty_like(self.weights) if s.mu else None
        for table, key in ((self.weights, self.tensor([7])), (self.velocity, None)):
            if table is not None:
                rows = table[filled_from:]
                described = Table(address(rows), width=rows.shape[1], bfloat16=self._is_bfloat16)
                library.call("fill", described, len(rows), 0, key)
        self.ring = min(s.classes, s.sweep_period) + 1
        self._identity = torch.eye(2, dtype=torch.float64, device=library.device)
        self.products = self._identity.repeat(self.ring, 1, 1) if s.lazy else None
        self.last_step = torch.zeros(s.classes, dtype=torch.int32, device=library.device) if s.lazy else None
        self._steps, self._steps_on_device = 0, self.tensor([0])
        self._lr = self.tensor([s.lr])
        self._keep = self.tensor([1 - s.lr * s.decoupled_decay])
        top = (
            [1 - s.lr * s.l2 * (1 + s.mu), -s.lr * s.mu**2] if s.nesterov else [1 - s.lr * s.l2, -s.lr * s.mu]
        )
        self._coasting = torch.tensor([top, [s.l2, s.mu]], dtype=torch.float64, device=library.device)
        self._coasting[:, 0] *= 1 - s.lr * s.decoupled_decay

    def tensor(self, values: object) -> torch.Tensor:
        return torch.tensor(values, device=self.library.device)

    def sample(self, labels: torch.Tensor, stream: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        key = StepKey(stream, address(self._steps_on_device))
        classes, length = self.settings.classes, ctypes.c_int64()
        index = self._empty(min(max(len(labels), self.quota), classes), dtype=torch.int64)
        target = torch.empty_like(labels)
        self.library.call("sample", labels, len(labels), 0, classes, self.quota, key, index, target, length)
        return index[: length.value], target

    def step(
        self,
        features: torch.Tensor,
        index: torch.Tensor,
        target: torch.Tensor,
        by_rows: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss and the features' gradient. The centres step, unless `by_rows` takes their gradient."""
        s, call, batch = self.settings, self.library.call, len(features)
        norms = features.norm(dim=1, keepdim=True).clamp(min=1e-6) if s.normalize else 1
        units = features / norms
        problem = Problem(
            *map(address, (units, target, index)),
            *(batch, len(index), s.dim, s.sub_centers, s.scale, s.threshold or math.inf, s.normalize),
            *(s.half_products, s.cache_bytes, s.chunk_logits or self.library.default_chunk_logits),
        )
        tensors = self.weights, self.velocity, None, self.last_step, self.products
        table = Table(*map(address, tensors), self.weights.shape[1], 4, self._is_bfloat16)
        cache = self.library.allocate(self.library.cache_bytes(problem))
        statistics, directions = self._empty(3, batch), self._empty(2, batch, s.dim)
        call("forward", problem, table, statistics, directions, cache)

        losses, slopes = self._losses(statistics[:2])
        by_features = (directions * slopes.unsqueeze(2)).sum(0)
        if s.normalize:
            by_features = (by_features - units * (by_features * units).sum(1, keepdim=True)) / norms

        upstream = Upstream(address(statistics), address(slopes), cache)
        if by_rows is None:
            self._update(problem, table, upstream)
        else:
            call("gradient", problem, table, upstream, by_rows)
        self.library.release(cache)
        return losses.mean(), by_features

    def centers(self, first: int = 0) -> torch.Tensor:
        """The rows from `first` on as they are now, in float64."""
        weights = self.weights[first:].double()
        if self.products is None:
            return weights
        ww, wv = self.products[self.last_step[first:].long(), 0].T.unsqueeze(2)
        return ww * weights + (0 if self.velocity is None else wv * self.velocity[first:].double())

    def _losses(self, statistics: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each image's loss, and the gradient of their mean by the statistics."""
        (m1, m2, m3), given = self.settings.margins, statistics.double().requires_grad_()
        negatives, cosine = given
        if (m1, m2) != (1, 0):
            angle = m1 * cosine.clamp(-1 + 1e-9, 1 - 1e-9).acos() + m2
            turns = (angle / math.pi).floor()
            cosine = (angle - turns * math.pi).cos() - 2 * turns
        losses = torch.nn.functional.softplus(negatives - self.settings.scale * (cosine - m3), threshold=50)
        return losses.detach(), torch.autograd.grad(losses.mean(), given)[0].float()

    def _update(self, problem: object, table: object, upstream: object) -> None:
        """With the sweep and the ring of passes/lazy/history.py."""
        s, period = self.settings, self.ring - 1
        chunk = math.ceil(s.classes / period) if s.lazy else 0
        stale = (torch.arange(chunk, device=self.library.device) + self._steps % period * chunk) % s.classes
        counter = address(self._steps_on_device)
        rule = Rule(0, s.nesterov, s.l2, s.mu, lr=address(self._lr), keep=address(self._keep))
        update = Update(rule, StepKey(0, counter), counter, self.ring, address(stale), chunk)
        self.library.call("update", problem, table, upstream, update)
        self._steps += 1
        self._steps_on_device += 1
        if self.products is not None:
            self.products = (self._coasting @ self.products).contiguous()
            self.products[self._steps % self.ring] = self._identity

    @property
    def _is_bfloat16(self) -> bool:
        return self.settings.table_dtype == torch.bfloat16

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.library.device)
