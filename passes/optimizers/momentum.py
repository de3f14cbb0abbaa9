"""Momentum, and SGD as momentum 0.

A step without a gradient multiplies a row and its velocity by a 2x2 matrix. The history holds products of
these matrices. They are never inverted, since mu^k underflows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import paddle

from passes import ir
from passes.ir import Operation, Value, ops
from passes.optimizers import LINEAR_WIDTH, Optimizer, affine


@dataclass(frozen=True)
class Momentum(Optimizer):
    op_kinds = ("momentum_", "sparse_momentum", "sgd_")
    classes = ("Momentum", "SGD")
    state: ClassVar = {"velocity": "momentum"}

    mu: float = 0.0
    nesterov: bool = False
    is_sgd: bool = False

    @classmethod
    def of_op(cls, op: Operation, l2: float) -> Momentum:
        own = op.attrs()
        if own.get("regularization_method") == "l2_decay":
            l2 += own["regularization_coeff"]
        return cls(l2, own.get("mu", 0.0), own.get("use_nesterov", False), ir.kind(op) == "sgd_")

    @classmethod
    def of_python(cls, optimizer: Any, l2: float) -> Momentum:
        if isinstance(optimizer, paddle.optimizer.SGD):
            return cls(l2, is_sgd=True)
        return cls(l2 + optimizer._regularization_coeff, optimizer._momentum, optimizer._use_nesterov)

    @staticmethod
    def create(rate: Any, decay: float | None, settings: Any) -> Any:
        nesterov = settings.use_nesterov
        return paddle.optimizer.Momentum(rate, settings.momentum, use_nesterov=nesterov, weight_decay=decay)

    def used_state(self) -> list[str]:
        return ["velocity"] if self.mu else []

    def step(
        self, op: Operation, rows: dict[str, Value], grad: Value, keep: Value | None
    ) -> dict[str, Value]:
        """Build new ops, because `op` may be the sparse one, or have a velocity that is not needed."""
        weights: Value = rows.get("master_param", rows["param"])
        lr = ir.operand(op, "learning_rate")
        grad = ir.cast(grad, weights.dtype)
        state = {}
        if keep is not None:
            weights = ops.multiply_(weights, ir.cast(keep, weights.dtype))
        if self.mu:
            settings = (self.mu, self.nesterov, "l2_decay" if self.l2 else "", self.l2, False, 1.0)
            weights, state["velocity"], _ = ops.momentum_(
                weights, grad, rows["velocity"], lr, None, *settings
            )
        else:
            if self.l2:  # w -= (lr * l2) * w. A factor 1 - lr * l2 would round most of a small decay away.
                weights = ops.sgd_(weights, paddle.scale(lr, self.l2), weights, None, False)[0]
            weights = ops.sgd_(weights, lr, grad, None, False)[0]
        return {name: state.get(name, weights) for name in rows}

    def kernel_rule(self, op: Operation) -> dict[str, Any]:
        return {"kind": 0, "nesterov": self.nesterov, "beta1": self.mu}

    def why_not_native(self) -> None:
        return None

    def merged_form(self, op: Operation) -> tuple[str, tuple[str, ...], dict[str, Any]] | None:
        if ir.kind(op) != "momentum_" or op.attrs()["rescale_grad"] != 1:
            return None
        settings = {"mu": self.mu, "l2": self.l2, "nesterov": self.nesterov}
        return "many_momentum", ("param", "grad", "velocity"), settings

    def why_not_lazy(self) -> None:
        return None

    def history_width(self, decays: bool) -> int:
        return LINEAR_WIDTH if decays or self.l2 or not self.is_sgd else 0

    def advanced(self, history: Any, op: Operation, keep: Value) -> Value:
        l2 = self.l2
        mu = self.mu
        lr = ir.cast(ir.operand(op, "learning_rate"), paddle.float64)
        by_rate = [[l2 * (1 + mu), mu * mu] if self.nesterov else [l2, mu], [0.0, 0.0]]
        # (A @ P).ravel() == P.ravel() @ kron(A.T, I): one matrix product serves the whole ring.
        fixed = ir.constant(np.kron(np.array([[1, 0], [l2, mu]], float).T, np.eye(2)))
        per_rate = ir.constant(np.kron(np.array(by_rate, float).T, np.eye(2)))
        step = ops.subtract(fixed, ops.multiply(per_rate, lr))
        if ir.literal(keep) != 1:
            step = ops.multiply(step, paddle.transpose(affine(keep, [1, 1, 0, 0], [0, 0, 1, 1]), [1, 0]))
        return ops.matmul(history.products, step, False, False)
