"""What a lazily updated table must remember in order to bring any row up to date.

A row that gets no gradient in step t evolves linearly, `[w, v] <- A_t [w, v]`, where

    A_t = [[1 - lr*l2,          -lr*mu  ], [l2, mu]] @ diag(keep, 1)
    A_t = [[1 - lr*l2*(1 + mu), -lr*mu^2], [l2, mu]] @ diag(keep, 1)        with Nesterov

and `keep` is decoupled decay, applied before the update. For a table NAME of N rows, three variables hold
the history. The startup program creates them in the state "every row is current".

    NAME@steps      int64   [1]     t, the number of updates so far
    NAME@products   float64 [R, 4]  a ring. Slot s % R holds A_(t-1) @ ... @ A_s as (ww, wv, vw, vv), for the
                                    R latest s. Slot t % R, the current slot, is the identity.
    NAME@last_step  int32   [N]     each row's slot: s % R if the stored row is its state after s updates

So with `ww, wv, vw, vv = products[last_step[row]]`, the row is now `ww*w + wv*v` and its velocity
`vw*w + vv*v`. When mu is 0, wv is 0 and no velocity is needed. Products are never inverted: mu^k underflows.

A step does this, and a skipped step does none of it:

1. Sweep. Bring the rows `(t % (R - 1) * chunk + arange(chunk)) % N`, with `chunk = ceil(N / (R - 1))`, up to
   date and mark them with the current slot. No row then outlives its slot, however long the run.
2. Bring the sampled rows up to date, update them, and mark them with slot (t + 1) % R.
3. Advance: multiply every product by A_t, reset slot (t + 1) % R to the identity, and count the step.

The ring has one slot to spare, so the sweep may as well come after step 3.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import paddle

from passes import ir
from passes.ir import Program, Value, ops

# Steps between two sweeps of a row. A step pays for this many products and for N / SWEEP_PERIOD rows.
SWEEP_PERIOD = 4096
_IDENTITY = np.array([[1.0, 0.0, 0.0, 1.0]])


def variable_names(table_name: str) -> dict[str, str]:
    """The scope name of each field of `History`."""
    return {field: f"{table_name}@{field}" for field in ("last_step", "products", "steps")}


def fresh_state(num_rows: int) -> dict[str, np.ndarray]:
    """What the startup program puts in each field."""
    return {
        "last_step": np.zeros(num_rows, np.int32),
        "products": np.tile(_IDENTITY, (_ring_length(num_rows), 1)),
        "steps": np.zeros(1, np.int64),
    }


def current_rows(
    weights: np.ndarray, velocity: np.ndarray | None, last_step: np.ndarray, products: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Stored rows `[n, ...]` and their `last_step` `[n]` -> their weights and velocity now, in NumPy.

    The results are float32, or float64 for a float64 table.
    """
    dtype = np.float64 if weights.dtype == np.float64 else np.float32
    ww, wv, vw, vv = products[last_step].astype(dtype).T.reshape(4, len(weights), *[1] * (weights.ndim - 1))
    weights = weights.astype(dtype, copy=False)
    if velocity is None:
        return ww * weights, None
    velocity = velocity.astype(dtype, copy=False)
    return ww * weights + wv * velocity, vw * weights + vv * velocity


def _ring_length(num_rows: int) -> int:
    return min(max(num_rows, 1), SWEEP_PERIOD) + 1


def _integer(number: int) -> Value:
    return paddle.full([1], number, "int64")


@dataclass(frozen=True)
class History:
    """The three variables in one program. The methods emit ops at the current insertion point."""

    last_step: Value
    products: Value
    steps: Value

    @classmethod
    def create(cls, program: Program, startup: Program, table_name: str, num_rows: int) -> History:
        with ir.appending_to(startup):
            initial = {
                "last_step": paddle.full([num_rows], 0, "int32"),
                "products": paddle.tile(ir.constant(_IDENTITY), [_ring_length(num_rows), 1]),
                "steps": _integer(0),
            }
        names = variable_names(table_name)
        return cls(**{key: ir.create_variable(program, startup, names[key], initial[key]) for key in names})

    def sweep_rows(self) -> Value:
        """This step's rows to refresh: int64, of a fixed length, without repeats."""
        num_rows, period = self.last_step.shape[0], self.products.shape[0] - 1
        chunk = -(-num_rows // period)
        start = ops.multiply(ops.remainder(self.steps, _integer(period)), _integer(chunk))
        return ops.remainder(ops.add(paddle.arange(chunk, dtype="int64"), start), _integer(num_rows))

    def factors(self, index: Value, dtype: object) -> list[Value]:
        """ww, wv, vw and vv of the rows `index`, each of shape [len(index), 1]."""
        products = ops.gather(self.products, ops.gather(self.last_step, index, 0), 0)
        return paddle.split(ir.cast(products, dtype), 4, axis=1)

    def mark_current(self, index: Value) -> None:
        """Record that the stored rows `index` have seen every step counted so far."""
        slot = ops.cast(self._slot(self.steps), paddle.int32)
        zeros = ops.full_like(index, 0, paddle.int32, ir.any_place())
        ops.scatter_(self.last_step, index, ops.add(zeros, slot), True)

    def advance(self, lr: Value, mu: float, l2: float, nesterov: bool, keep: Value | None = None) -> None:
        """Count one step with these settings, in place. `lr` and `keep` hold one number each."""
        fixed = np.array([[1.0, 0.0], [l2, mu]])
        per_lr = -np.array([[l2 * (1 + mu), mu * mu] if nesterov else [l2, mu], [0.0, 0.0]])

        def on_flat_products(matrix: np.ndarray) -> Value:
            # (A @ P).ravel() == P.ravel() @ kron(A.T, I): one matrix product serves the whole ring.
            return ir.constant(np.kron(matrix.T, np.eye(2)))

        lr = ir.cast(lr, paddle.float64)
        step = ops.add(on_flat_products(fixed), ops.multiply(on_flat_products(per_lr), lr))
        if keep is not None:
            on_weights = np.array([[1.0], [1.0], [0.0], [0.0]])
            keep = ops.multiply(ir.constant(on_weights), ir.cast(keep, paddle.float64))
            step = ops.multiply(step, ops.add(keep, ir.constant(1 - on_weights)))
        steps = ops.add(self.steps, _integer(1))
        products = ops.matmul(self.products, step, False, False)
        ops.assign_out_(ops.scatter(products, self._slot(steps), ir.constant(_IDENTITY), True), self.products)
        ops.assign_out_(steps, self.steps)

    def _slot(self, steps: Value) -> Value:
        return ops.remainder(steps, _integer(self.products.shape[0]))
