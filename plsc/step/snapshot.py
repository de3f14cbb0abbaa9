"""State that the forward pass changes, kept so that a skipped step can put it back."""

import math
from collections.abc import Sequence

import paddle

from passes import ir
from passes.ir import Program, Value

_NORMS = ("batch_norm_", "sync_batch_norm_")


def running_statistics(program: Program) -> list[Value]:
    """The means and variances that the forward pass overwrites."""
    norms = [op for op in program.global_block().ops if ir.kind(op) in _NORMS]
    training = [op for op in norms if not op.attrs()["is_test"] and not op.attrs()["use_global_stats"]]
    return [ir.operand(op, name) for op in training for name in ("mean", "variance")]


class Snapshot:
    """Variables as they were before the program used any: one copy for each dtype."""

    def __init__(self, program: Program, variables: Sequence[Value]) -> None:
        order, distinct = ir.positions(program), {each.hash(): each for each in variables}.values()
        dtypes = dict.fromkeys(variable.dtype for variable in distinct)
        self._groups = [[each for each in distinct if each.dtype == dtype] for dtype in dtypes]
        self._copies = []
        for group in self._groups:
            users = [op for variable in group for op in ir.users(variable)]
            with ir.inserting_before(min(users, key=lambda op: order[op.id()])):
                self._copies.append(_joined(group))

    def current(self) -> list[Value]:
        return list(map(_joined, self._groups))

    def restore(self) -> None:
        for group, copy in zip(self._groups, self._copies, strict=True):
            parts = paddle.split(copy, [math.prod(variable.shape) for variable in group])
            for variable, part in zip(group, parts, strict=True):
                paddle.assign(part if variable.ndim == 1 else part.reshape(variable.shape), variable)


def _joined(variables: Sequence[Value]) -> Value:
    return paddle.concat([each if each.ndim == 1 else each.reshape([-1]) for each in variables])
