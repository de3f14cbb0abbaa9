"""The model of examples/recommendation.py, with and without the passes, and in PyTorch."""

from collections.abc import Iterator

import numpy as np

import plsc
from benchmarks.harness import Case, ours, peer
from plsc.timing.clock import median_seconds

WIDTH = 64
HISTORY = 7


def in_paddle(items: int, lookups: int, with_passes: bool) -> float:
    plsc.init("cpu")
    from examples import recommendation

    steps = 200 if with_passes or items < 1_000_000 else 7
    return recommendation.train(items, WIDTH, lookups, steps, with_passes).step_seconds


def in_pytorch(items: int, lookups: int) -> float:
    """Only the rows that a step looks up move, so its numbers are not those of the model as written."""
    import torch
    from torch import nn

    from benchmarks.baseline.head import HeadSettings, SampledRows, optimizer_of

    settings = HeadSettings(weight_decay=1e-4)
    table = torch.empty(items, WIDTH).uniform_(-0.5, 0.5)
    tower = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))
    tower_optimizer = optimizer_of(list(tower.parameters()), settings, fused=True)
    table_optimizer = SampledRows(table, settings, lambda function: torch.compile(function, dynamic=True))
    random = np.random.default_rng(0)

    def step() -> None:
        ids = torch.from_numpy(items ** random.random((lookups // (HISTORY + 1), HISTORY + 1))).long() - 1
        index, places = ids.unique(return_inverse=True)
        rows = table[index].requires_grad_()
        found = nn.functional.embedding(places, rows)
        logits = tower(torch.cat([found[:, 1:].mean(1), found[:, 0]], 1))
        tower_optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, (ids[:, :1] % 2).float()).backward()
        tower_optimizer.step()
        table_optimizer.step(index, rows)

    return median_seconds(step)


def cases() -> Iterator[Case]:
    for items, lookups in [(5_000_000, 4096), (50_000, 128)]:
        contenders = [
            ours(in_paddle, items, lookups, True, name="After the passes"),
            peer("As written", in_paddle, items, lookups, False),
            peer("PyTorch, looked-up rows only", in_pytorch, items, lookups),
        ]
        yield Case(f"{items:,} rows, {lookups:,} lookups", contenders, shows_memory=True)
