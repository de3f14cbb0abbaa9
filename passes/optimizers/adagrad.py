"""Adagrad. A row without a gradient does not move, unless the weights are decayed beside the optimizer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import paddle

from passes.ir import Operation
from passes.optimizers import Optimizer


@dataclass(frozen=True)
class Adagrad(Optimizer):
    op_kinds = ("adagrad_",)
    classes = ("Adagrad",)
    takes_decay = False
    state: ClassVar = {"moment": "squares"}

    @classmethod
    def of_op(cls, op: Operation, l2: float) -> Adagrad:
        return cls(l2)

    @classmethod
    def of_python(cls, optimizer: Any, l2: float) -> Adagrad:
        return cls(l2)

    @staticmethod
    def create(rate: Any, decay: float | None, settings: Any) -> Any:
        return paddle.optimizer.Adagrad(rate)

    def kernel_rule(self, op: Operation) -> dict[str, Any]:
        return {"kind": 2, "epsilon": op.attrs()["epsilon"]}

    def why_not_native(self) -> None:
        return None
