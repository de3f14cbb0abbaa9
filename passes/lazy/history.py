"""What the steps that a row has missed did to it, for all rows of a lazily updated table.

What those steps do depends on the optimizer and on when they began, but not on the row. So it is kept once
for each beginning, as a few numbers that the optimizer explains. A table NAME has:

    NAME@steps      int64   [1]     t, the number of updates so far
    NAME@products   float64 [R, W]  a ring. Slot s % R holds what updates s + 1 to t do, for the R latest s.
                                    Slot t % R, the current slot, is the identity. W is 4 for momentum.
    NAME@last_step  int32   [N]     each row's slot: s % R if the stored row is its state after s updates

A step does this, and a skipped step does none of it:

1. Sweep. Bring the rows `(t % (R - 1) * chunk + arange(chunk)) % N`, with `chunk = ceil(N / (R - 1))`, up to
   date and mark them with the current slot. No row then outlives its slot, however long the run.
2. Bring the sampled rows up to date, update them, and mark them with slot (t + 1) % R.
3. Advance: add this step to every slot, reset slot (t + 1) % R to the identity, and count the step.

The ring has one slot to spare, so the sweep may as well come after step 3.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import paddle

from passes import ir
from passes.ir import Value, ops
from passes.optimizers import Optimizer

# Steps between two sweeps of a row. A step pays for this many products and for N / SWEEP_PERIOD rows.
SWEEP_PERIOD = 4096


def variable_names(table_name: str) -> dict[str, str]:
    """The scope name of each variable of `History`."""
    return {field: f"{table_name}@{field}" for field in ("last_step", "products", "steps")}


def current_tables(
    optimizer: type[Optimizer], stored: Sequence[np.ndarray], last_step: np.ndarray, products: np.ndarray
) -> list[np.ndarray]:
    """Stored rows `[n, ...]` of the weights and then of the optimizer's state -> their values now."""
    factors = products[last_step].astype(stored[0].dtype).T
    return optimizer.caught_up(stored, factors.reshape(*factors.shape, *[1] * (stored[0].ndim - 1)))


def _integer(number: int) -> Value:
    return paddle.full([1], number, "int64")


@dataclass(frozen=True)
class History:
    """The three variables in one program. The methods emit ops at the current insertion point."""

    last_step: Value
    products: Value
    steps: Value

    def sweep_rows(self) -> Value:
        """This step's rows to refresh: int64, of a fixed length, without repeats."""
        num_rows = self.last_step.shape[0]
        period = self.products.shape[0] - 1
        chunk = -(-num_rows // period)
        start = ops.multiply(ops.remainder(self.steps, _integer(period)), _integer(chunk))
        return ops.remainder(ops.add(paddle.arange(chunk, dtype="int64"), start), _integer(num_rows))

    def factors(self, index: Value, dtype: object, axis: int) -> list[Value]:
        """The numbers of the rows' slots, each shaped to multiply the rows."""
        slots = ops.gather(ir.cast(self.products, dtype), ops.gather(self.last_step, index, 0), 0)
        # Splitting along the second axis would take longer than all the rest.
        return ops.unbind(paddle.unsqueeze(paddle.transpose(slots, [1, 0]), 2 - axis), 0)

    def mark_current(self, index: Value) -> None:
        """Record that the stored rows `index` have seen every step counted so far."""
        slot = ops.cast(self._slot(self.steps), paddle.int32)
        zeros = ops.full_like(index, 0, paddle.int32, ir.any_place())
        ops.scatter_(self.last_step, index, ops.add(zeros, slot), True)

    def with_current_slot(self, numbers: Value) -> Value:
        return ops.scatter(self.products, self._slot(self.steps), numbers, True)

    def advance(self, products: Value, identity: np.ndarray) -> None:
        """Count one step, after which the ring holds `products`."""
        steps = ops.add(self.steps, _integer(1))
        blank = ir.constant(identity)
        ops.assign_out_(ops.scatter(products, self._slot(steps), blank, True), self.products)
        ops.assign_out_(steps, self.steps)

    def _slot(self, steps: Value) -> Value:
        return ops.remainder(steps, _integer(self.products.shape[0]))
