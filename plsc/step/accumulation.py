"""Gradients averaged over several runs, for one update."""

from collections.abc import Sequence

import paddle

from passes.ir import Value
from plsc.distributed.hashing import integer
from plsc.errors import UserError
from plsc.head.graph import HeadGraph
from plsc.step.gradients import Gradient
from plsc.step.variables import create_scratch


class Accumulation:
    """A window of `runs` runs. What is not finite stays in the sums until the window ends, and skips it."""

    def __init__(self, runs: int) -> None:
        self._runs = runs
        counter = create_scratch([1], "int64")
        self._position = paddle.assign(counter)
        paddle.assign(paddle.remainder(self._position + integer(1), integer(runs)), counter)
        self._is_first = self._position == integer(0)
        self.is_last = self._position == integer(runs - 1)

    def add_gradients(self, gradients: Sequence[Gradient], heads: Sequence[HeadGraph]) -> None:
        capacities = {head.table_name: _capacity(head) for head in heads}
        for gradient in gradients:
            if gradient.index is None:
                gradient.value = self.add(gradient.value, gradient.dense_shape)
            else:
                self._add_rows(gradient, capacities[gradient.parameters[0].name])

    def add(self, value: Value, shape: Sequence[int]) -> Value:
        """The window's sum so far, over its length."""
        total = create_scratch(shape, value.dtype)
        updated = self._since_start(total) + value / self._runs
        paddle.assign(updated, total)
        return updated

    def _add_rows(self, gradient: Gradient, capacity: int) -> None:
        """Each run has its own sample, so the window keeps them side by side, padded with zero rows."""
        assert gradient.index is not None
        width = gradient.dense_shape[1]
        rows, index = (
            create_scratch([self._runs * capacity, width], "float32"),
            create_scratch([self._runs * capacity], "int64"),
        )
        places = (
            paddle.cumsum(paddle.ones_like(gradient.index)) - integer(1) + self._position * integer(capacity)
        )
        gradient.value = paddle.scatter(self._since_start(rows), places, gradient.value / self._runs)
        # The padding names a row that is sampled anyway, so that `center_update: sampled` moves no other.
        gradient.index = paddle.scatter(
            paddle.where(self._is_first, gradient.index[:1], index), places, gradient.index
        )
        paddle.assign(gradient.value, rows)
        paddle.assign(gradient.index, index)

    def _since_start(self, total: Value) -> Value:
        return paddle.where(self._is_first.reshape([]), paddle.zeros([], total.dtype), total)


def _capacity(head: HeadGraph) -> int:
    batch, classes = head.sample.labels.shape[0], len(head.classes)
    if batch == -1 and head.sample.quota < classes:
        raise UserError("accumulate_steps with a sample_ratio below 1 needs a fixed batch size, not -1")
    return min(max(head.sample.quota, batch), classes)
