"""All that the passes and the trainer know about an optimizer. Each file here holds one `Optimizer`."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import paddle

from passes import ir
from passes.ir import Operation, Value, ops

LINEAR_WIDTH = 4


@dataclass(frozen=True)
class Optimizer(ABC):
    """An optimizer with its settings.

    The catch-up law says what steps without a gradient do to a row. The one here is linear, and so exact: the
    history holds a matrix (ww, wv, vw, vv), and the row is now `ww*w + wv*v`, and its state `vw*w + vv*v`.
    """

    op_kinds: ClassVar[tuple[str, ...]]
    classes: ClassVar[tuple[str, ...]]  # in paddle.optimizer
    state: ClassVar[dict[str, str]]  # the op's inputs that have a row for each row -> their checkpoint names
    takes_decay: ClassVar[bool] = True  # If not, the trainer decays the weights beside the optimizer.

    l2: float = 0.0

    @classmethod
    @abstractmethod
    def of_op(cls, op: Operation, l2: float) -> Optimizer:
        """Read the settings from the op. `l2` is the coefficient of a regulariser that was written as ops."""

    @classmethod
    @abstractmethod
    def of_python(cls, optimizer: Any, l2: float) -> Optimizer:
        """Read the settings from Paddle's optimizer object, before any op exists."""

    @staticmethod
    @abstractmethod
    def create(rate: Any, decay: float | None, settings: Any) -> Any:
        """Paddle's object for the trainer's settings."""

    def used_state(self) -> list[str]:
        """The keys of `state` that an update by rows needs."""
        return list(self.state)

    def step(
        self, op: Operation, rows: dict[str, Value], grad: Value, keep: Value | None
    ) -> dict[str, Value]:
        """Update `rows`, which are copies that stand for the op's inputs, after multiplying them by `keep`.

        The op itself does it here, with its own step count and skip on overflow.
        """
        weights = rows.get("master_param", rows["param"])
        if self.l2:
            grad = ops.add(grad, ir.cast(paddle.scale(weights, self.l2), grad.dtype))
        if keep is not None:
            rows = {**rows, "param": ops.multiply_(weights, keep)}
        for name, value in {**rows, "grad": grad}.items():
            op.operand(op.get_input_names().index(name)).set_source(value)
        updated = {name: op.result(op.get_output_names().index(f"{name}_out")) for name in rows}
        for name, value in updated.items():
            value.set_type(rows[name].type())
        return updated

    def kernel_rule(self, op: Operation) -> dict[str, Any]:
        """The fields of `Rule` in plsc/kernels/head/formulas.h, if there is no `why_not_native`."""
        raise NotImplementedError

    def why_not_native(self) -> str | None:
        return "the optimizer has no kernel rule"

    def merged_form(self, op: Operation) -> tuple[str, tuple[str, ...], dict[str, Any]] | None:
        """A native operator for many such ops, the inputs that it takes as lists, and its settings."""
        return None

    def why_not_lazy(self) -> str | None:
        if self.l2:
            return "L2 decay gives every row a gradient in every step; use AdamW's weight_decay instead"
        return None

    def history_width(self, decays: bool) -> int:
        """The numbers in a slot of the history, or 0 if rows without a gradient do not move.

        `decays` says that the weights are scaled before each update.
        """
        return LINEAR_WIDTH if decays else 0

    def advanced(self, history: Any, op: Operation, keep: Value) -> Value:
        """The history's products after this step. It is built before `step`."""
        return ops.multiply(history.products, affine(keep, [1, 1, 0, 0], [0, 0, 1, 1]))

    @staticmethod
    def identity(width: int) -> np.ndarray:
        return np.array([[1.0, 0.0, 0.0, 1.0]])

    @staticmethod
    def caught_up(stored: Sequence[np.ndarray], factors: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The up-to-date weights and state, computed in NumPy."""
        ww, wv, vw, vv = factors
        if len(stored) == 1:
            return [ww * stored[0]]
        return [ww * stored[0] + wv * stored[1], vw * stored[0] + vv * stored[1]]

    @staticmethod
    def current_weights(stored: Sequence[Value], factors: Sequence[Value]) -> Value:
        if len(stored) == 1:
            return ops.multiply_(stored[0], factors[0])
        return ops.add_(ops.multiply(stored[0], factors[0]), ops.multiply(stored[1], factors[1]))

    @staticmethod
    def current_state(stored: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
        """The up-to-date optimizer state. This overwrites `stored`."""
        weights, *state = stored
        return [ops.add_(ops.multiply_(v, factors[3]), ops.multiply_(weights, factors[2])) for v in state]


def affine(number: Value, slopes: Any, offsets: Any) -> Value:
    """`slopes * number + offsets`, as float64 `[1, n]`. Paddle's `scale` would round them to float32."""
    slope = ir.constant(np.array([slopes], np.float64))
    offset = ir.constant(np.array([offsets], np.float64))
    return ops.add_(ops.multiply(slope, ir.cast(number, paddle.float64)), offset)


@functools.cache
def by_name() -> dict[str, type[Optimizer]]:
    """An optimizer is named after its file."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return {name_of(each): each for each in Optimizer.__subclasses__()}


def name_of(kind: type[Optimizer]) -> str:
    return kind.__module__.rpartition(".")[2]


def class_names() -> str:
    return ", ".join(name for each in by_name().values() for name in each.classes)


def of_op(op: Operation, l2: float = 0.0) -> Optimizer | None:
    return next((each.of_op(op, l2) for each in by_name().values() if ir.kind(op) in each.op_kinds), None)


def of_python(optimizer: Any) -> Optimizer | None:
    decay = getattr(optimizer, "regularization", None)
    l2 = decay._coeff if isinstance(decay, paddle.regularizer.L2Decay) else 0.0
    for each in by_name().values():
        if isinstance(optimizer, tuple(getattr(paddle.optimizer, name) for name in each.classes)):
            return each.of_python(optimizer, l2)
    return None


def with_state(names: Collection[str]) -> type[Optimizer]:
    """The optimizer whose state a checkpoint holds under these names. Only momentum may have no state."""
    return next(each for each in by_name().values() if set(names or ["momentum"]) <= {*each.state.values()})
