"""Gradients averaged over several runs, for one update."""

from collections.abc import Container, Sequence

import paddle

from passes import ir
from passes.ir import Value
from plsc import device
from plsc.distributed.hashing import integer
from plsc.errors import UserError
from plsc.head.graph import HeadGraph
from plsc.step.gradients import Gradient
from plsc.step.variables import create_host_counter, create_scratch, host_integer


class Accumulation:
    """A window of `runs` runs. What is not finite stays in the sums until the window ends, and skips it.

    `weight` is the total weight of this run's examples, if runs may differ in that.
    """

    def __init__(self, runs: int, weight: Value | None) -> None:
        self._runs = runs
        self._weight = weight
        counter = create_scratch([1], "int64")
        self._position = paddle.assign(counter)
        paddle.assign(paddle.remainder(self._position + integer(1), integer(runs)), counter)
        self._is_first = self._position == integer(0)
        self.is_last = self._position == integer(runs - 1)
        self.is_last_on_the_host = _is_last_on_the_host(runs)
        self.merged: set[str] = set()  # the tables whose rows are summed class by class
        if weight is not None:
            self._mean_weight = paddle.clip(self.add(weight.reshape([1]), [1]), min=1e-30).reshape([])

    def add_dense(self, gradients: Sequence[Gradient]) -> None:
        for gradient in gradients:
            if gradient.index is None:
                total = self.add(self._weighted(gradient.value), gradient.dense_shape)
                gradient.value = self._unweighted(total)

    def add(self, value: Value, shape: Sequence[int]) -> Value:
        """Add `value` to the window. Returns the sum so far, divided by the window's length."""
        total = create_scratch(shape, value.dtype)
        updated = self._since_start(total) + value / self._runs
        paddle.assign(updated, total)
        return updated

    def add_rows(
        self, gradients: Sequence[Gradient], heads: Sequence[HeadGraph], native: Container[str]
    ) -> None:
        """Each run has its own sample, and the window keeps them side by side.

        For the tables in `native`, a GPU also merges the repeats. Paddle's ops would make the host wait
        several times for that.
        """
        capacities = {head.table_name: _capacity(head) for head in heads}
        for gradient in gradients:
            if gradient.index is None:
                continue
            name = gradient.parameters[0].name
            capacity = capacities[name]
            classes, width = gradient.dense_shape
            all_index = create_scratch([self._runs * capacity], "int64")
            all_rows = create_scratch([self._runs * capacity, width], "float32")
            rows = self._weighted(gradient.value) / self._runs
            if name in native and gradient.index.shape[0] == capacity:
                device.current().call(
                    "accumulate",
                    all_index=all_index,
                    all_rows=all_rows,
                    place_of=create_scratch([classes], "int64"),
                    run=self._position,
                    index=gradient.index,
                    rows=rows,
                )
                self.merged.add(name)
            else:
                index, rows = _padded(gradient.index, rows, capacity)
                places = paddle.arange(capacity, dtype="int64") + self._position * integer(capacity)
                ir.put_rows(all_index, places, index)
                ir.put_rows(all_rows, places, rows)
            gradient.index = all_index
            gradient.value = self._unweighted(all_rows)

    def _weighted(self, value: Value) -> Value:
        return value if self._weight is None else value * ir.cast(self._weight, value.dtype)

    def _unweighted(self, total: Value) -> Value:
        return total if self._weight is None else total / ir.cast(self._mean_weight, total.dtype)

    def _since_start(self, total: Value) -> Value:
        return paddle.where(self._is_first.reshape([]), paddle.zeros([], total.dtype), total)


def _is_last_on_the_host(runs: int) -> Value:
    counter = create_host_counter()
    position = ir.ops.remainder(ir.ops.add(counter, host_integer(1)), host_integer(runs))
    ir.ops.assign_out_(position, counter)
    return ir.ops.equal(position, host_integer(0))


def _padded(index: Value, rows: Value, capacity: int) -> tuple[Value, Value]:
    """The padding names a sampled row, so that `center_update: sampled` moves no other."""
    if index.shape[0] == capacity:
        return index, rows
    filled = paddle.cumsum(paddle.ones_like(index)) - integer(1)
    return (
        paddle.scatter(paddle.tile(index[:1], [capacity]), filled, index),
        paddle.scatter(paddle.zeros([capacity, rows.shape[1]]), filled, rows),
    )


def _capacity(head: HeadGraph) -> int:
    batch = head.sample.labels.shape[0]
    classes = len(head.classes)
    if batch == -1 and head.sample.quota < classes:
        raise UserError("accumulate_steps with a sample_ratio below 1 needs a fixed batch size, not -1")
    largest_sample = max(head.sample.quota, batch)  # Every positive is kept, even beyond the quota.
    return min(largest_sample, classes)
