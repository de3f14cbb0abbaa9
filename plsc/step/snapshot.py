"""State that the forward pass changes, kept so that a skipped step can put it back."""

import math
from collections.abc import Sequence

import paddle

from passes import ir
from passes.ir import Program, Value


class Snapshot:
    """Variables as they were before the program used any: one copy for each dtype."""

    def __init__(self, program: Program) -> None:
        order = ir.positions(program)
        # Whole numbers are counters and inputs, which go on through a skipped step.
        self._groups = _by_dtype(
            [each for each in ir.written_variables(program) if "float" in ir.dtype_name(each.dtype)]
        )
        self._copies = []
        for group in self._groups:
            users = [ir.outermost(op) for variable in group for op in ir.users(variable)]
            with ir.inserting_before(min(users, key=lambda op: order[op.id()])):
                self._copies.append(_joined(group))

    def restore(self) -> None:
        for group, copy in zip(self._groups, self._copies, strict=True):
            parts = paddle.split(copy, [math.prod(variable.shape) for variable in group])
            for variable, part in zip(group, parts, strict=True):
                paddle.assign(part if variable.ndim == 1 else part.reshape(variable.shape), variable)


def current(variables: Sequence[Value]) -> list[Value]:
    """Their present values, in one piece for each dtype."""
    return list(map(_joined, _by_dtype(variables)))


def _by_dtype(variables: Sequence[Value]) -> list[list[Value]]:
    distinct = {each.hash(): each for each in variables}.values()
    dtypes = dict.fromkeys(variable.dtype for variable in distinct)
    return [[each for each in distinct if each.dtype == dtype] for dtype in dtypes]


def _joined(variables: Sequence[Value]) -> Value:
    return paddle.concat([each if each.ndim == 1 else each.reshape([-1]) for each in variables])
