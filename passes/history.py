"""What the steps that a row has missed did to it, for all rows of a lazily updated table.

What those steps do depends on the optimizer and on when they began, but not on the row. So it is kept once
for each beginning, as a few numbers that `momentum_law` or `adam_law` explains. A table NAME has:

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
from types import ModuleType

import numpy as np
import paddle

from passes import adam_law, ir, momentum_law
from passes.ir import Program, Value, ops

# Steps between two sweeps of a row. A step pays for this many products and for N / SWEEP_PERIOD rows.
SWEEP_PERIOD = 4096
LINEAR_WIDTH = momentum_law.IDENTITY.size


def variable_names(table_name: str) -> dict[str, str]:
    """The scope name of each field of `History`."""
    return {field: f"{table_name}@{field}" for field in ("last_step", "products", "steps")}


def law(width: int) -> ModuleType:
    return momentum_law if width == LINEAR_WIDTH else adam_law


def identity(width: int) -> np.ndarray:
    return momentum_law.IDENTITY if width == LINEAR_WIDTH else adam_law.identity(width)


def is_blank(products: np.ndarray) -> bool:
    """Whether no row lags behind, as at the start and after `catch_up`."""
    return bool((products == identity(products.shape[1])).all())


def current_tables(
    stored: Sequence[np.ndarray], last_step: np.ndarray, products: np.ndarray
) -> list[np.ndarray]:
    """Stored rows `[n, ...]` of the weights and then of the optimizer's state -> their values now, in NumPy.

    The results are float32, or float64 for a float64 table.
    """
    dtype = np.float64 if stored[0].dtype == np.float64 else np.float32
    factors = products[last_step].astype(dtype).T
    factors = factors.reshape(*factors.shape, *[1] * (stored[0].ndim - 1))
    return law(products.shape[1]).in_numpy([each.astype(dtype, copy=False) for each in stored], factors)


def current_rows(
    weights: np.ndarray, velocity: np.ndarray | None, last_step: np.ndarray, products: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """`current_tables` for momentum."""
    found = current_tables([weights] if velocity is None else [weights, velocity], last_step, products)
    return found[0], None if velocity is None else found[1]


def _integer(number: int) -> Value:
    return paddle.full([1], number, "int64")


@dataclass(frozen=True)
class History:
    """The three variables in one program. The methods emit ops at the current insertion point."""

    last_step: Value
    products: Value
    steps: Value

    @classmethod
    def create(
        cls, program: Program, startup: Program, table_name: str, num_rows: int, width: int
    ) -> History:
        with ir.appending_to(startup):
            slots = min(max(num_rows, 1), SWEEP_PERIOD) + 1
            initial = {
                "last_step": paddle.full([num_rows], 0, "int32"),
                "products": paddle.tile(ir.constant(identity(width)), [slots, 1]),
                "steps": _integer(0),
            }
        names = variable_names(table_name)
        return cls(**{key: ir.create_variable(program, startup, names[key], initial[key]) for key in names})

    @property
    def width(self) -> int:
        return self.products.shape[1]

    def sweep_rows(self) -> Value:
        """This step's rows to refresh: int64, of a fixed length, without repeats."""
        num_rows, period = self.last_step.shape[0], self.products.shape[0] - 1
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

    def advance(self, products: Value) -> None:
        """Count one step, after which the ring holds `products`."""
        steps, blank = ops.add(self.steps, _integer(1)), ir.constant(identity(self.width))
        ops.assign_out_(ops.scatter(products, self._slot(steps), blank, True), self.products)
        ops.assign_out_(steps, self.steps)

    def _slot(self, steps: Value) -> Value:
        return ops.remainder(steps, _integer(self.products.shape[0]))
