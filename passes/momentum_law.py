"""What steps without a gradient do to a row under momentum or SGD: a linear map, and so exact.

Step t multiplies the row and its velocity, (w, v), by a 2x2 matrix A_t. A slot of the history holds the
product of these matrices as (ww, wv, vw, vv): the row is now `ww*w + wv*v`, and its velocity `vw*w + vv*v`.
Products are never inverted, since mu^k underflows.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle

from passes import ir
from passes.ir import Value, ops

IDENTITY = np.array([[1.0, 0.0, 0.0, 1.0]])


def in_numpy(stored: Sequence[np.ndarray], factors: Sequence[np.ndarray]) -> list[np.ndarray]:
    ww, wv, vw, vv = factors
    if len(stored) == 1:
        return [ww * stored[0]]
    return [ww * stored[0] + wv * stored[1], vw * stored[0] + vv * stored[1]]


def weights(stored: Sequence[Value], factors: Sequence[Value]) -> Value:
    if len(stored) == 1:
        return ops.multiply_(stored[0], factors[0])
    return ops.add_(ops.multiply(stored[0], factors[0]), ops.multiply(stored[1], factors[1]))


def state(stored: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
    """It overwrites `stored`."""
    if len(stored) == 1:
        return []
    return [ops.add_(ops.multiply_(stored[1], factors[3]), ops.multiply_(stored[0], factors[2]))]


def advanced(products: Value, lr: Value, mu: float, l2: float, nesterov: bool, keep: Value | None) -> Value:
    """The products after a step of momentum, before which the weights are multiplied by `keep`."""
    fixed = np.array([[1.0, 0.0], [l2, mu]])
    per_lr = -np.array([[l2 * (1 + mu), mu * mu] if nesterov else [l2, mu], [0.0, 0.0]])

    def on_flat_products(matrix: np.ndarray) -> Value:
        # (A @ P).ravel() == P.ravel() @ kron(A.T, I): one matrix product serves the whole ring.
        return ir.constant(np.kron(matrix.T, np.eye(2)))

    step = ops.multiply(on_flat_products(per_lr), ir.cast(lr, paddle.float64))
    step = ops.add(on_flat_products(fixed), step)
    if keep is not None:
        step = ops.multiply(step, paddle.transpose(_on_weights(keep), [1, 0]))
    return ops.matmul(products, step, False, False)


def decayed(products: Value, keep: Value) -> Value:
    """The products after a step that multiplies the weights by `keep`, and leaves the state alone."""
    return ops.multiply(products, _on_weights(keep))


def _on_weights(keep: Value) -> Value:
    which = np.array([[1.0, 1.0, 0.0, 0.0]])
    return ops.add(ops.multiply(ir.constant(which), ir.cast(keep, paddle.float64)), ir.constant(1 - which))
