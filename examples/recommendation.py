"""A recommendation model, written plainly and sped up by the passes alone.

    python examples/recommendation.py [--items 5000000] [--width 64] [--lookups 4096] [--steps 10]

It trains twice from the same start, without and with the passes, and prints the step times and how far the
losses differ. The default table takes 1.3 GB, and the plain run holds three of that size.
"""

import argparse
import statistics
import time
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import static

import passes

HISTORY = 7  # items a user has seen; with the candidate, an example makes 8 lookups


@dataclass(frozen=True)
class Training:
    losses: list[float]
    step_seconds: float  # the median
    reports: list[passes.Report]


@dataclass(frozen=True)
class Measurement:
    before: Training
    after: Training

    @property
    def speedup(self) -> float:
        return self.before.step_seconds / self.after.step_seconds

    @property
    def loss_difference(self) -> float:
        return float(np.abs(np.subtract(self.before.losses, self.after.losses)).max())


def build(num_items: int, width: int) -> paddle.Tensor:
    """Will this user click on the candidate item? Returns the loss."""
    seen = static.data("seen", [-1, HISTORY], "int64")
    candidate = static.data("candidate", [-1], "int64")
    clicked = static.data("clicked", [-1, 1], "float32")
    initializer = paddle.nn.initializer.Uniform(-0.5, 0.5)
    items = paddle.nn.Embedding(
        num_items, width, padding_idx=0, weight_attr=paddle.ParamAttr("items", initializer=initializer)
    )
    tower = paddle.nn.Sequential(paddle.nn.Linear(2 * width, 64), paddle.nn.ReLU(), paddle.nn.Linear(64, 1))
    logits = tower(paddle.concat([items(seen).mean(axis=1), items(candidate)], axis=1))
    loss = paddle.nn.functional.binary_cross_entropy_with_logits(logits, clicked)
    paddle.optimizer.Momentum(learning_rate=0.1, momentum=0.9, weight_decay=1e-4).minimize(loss)
    return loss


def batch(rng: np.random.Generator, num_items: int, size: int) -> dict[str, np.ndarray]:
    """A few items are popular and most are rare, so indices repeat. Odd items get clicked."""
    ids = (num_items ** rng.random((size, HISTORY + 1))).astype(np.int64) - 1
    return {"seen": ids[:, 1:], "candidate": ids[:, 0], "clicked": (ids[:, :1] % 2).astype(np.float32)}


def train(num_items: int, width: int, lookups: int, steps: int, with_passes: bool) -> Training:
    paddle.enable_static()
    paddle.seed(0)
    main = static.Program()
    startup = static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        loss = build(num_items, width)

    reports = passes.optimize_table(main, "items", startup) if with_passes else []

    rng = np.random.default_rng(0)
    executor = static.Executor()
    losses = []
    seconds = []
    with static.scope_guard(static.Scope()):
        executor.run(startup)
        for _ in range(steps):
            feed = batch(rng, num_items, lookups // (HISTORY + 1))
            start = time.perf_counter()
            losses.append(float(executor.run(main, feed=feed, fetch_list=[loss])[0]))
            seconds.append(time.perf_counter() - start)
    return Training(losses, statistics.median(seconds), reports)


def measure(num_items: int = 5_000_000, width: int = 64, lookups: int = 4096, steps: int = 10) -> Measurement:
    before = train(num_items, width, lookups, steps, with_passes=False)
    after = train(num_items, width, lookups, steps, with_passes=True)
    return Measurement(before, after)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--items", type=int, default=5_000_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--lookups", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=10)
    sizes = parser.parse_args(arguments)
    result = measure(sizes.items, sizes.width, sizes.lookups, sizes.steps)
    print(*result.after.reports, sep="\n")
    for name, training in (("before", result.before), ("after", result.after)):
        print(f"{name}: {training.step_seconds * 1e3:.1f} ms a step, last loss {training.losses[-1]:.6f}")
    print(f"{result.speedup:.1f} times faster; the losses differ by at most {result.loss_difference:.1e}")


if __name__ == "__main__":
    main()
