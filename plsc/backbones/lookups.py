"""Refusing an input that would look up a row outside a table. Paddle reads beside the table, or crashes."""

import numpy as np
import paddle

from passes import ir
from passes.ir import Operation, Program, Value
from passes.matching.table import Lookup
from plsc import scope
from plsc.errors import UserError
from plsc.process import using_paddle


class OutsideTable(UserError):
    pass


class LookupCheck:
    """Computes on the host the indices that follow from the input alone, with a part of the program."""

    def __init__(self, program: Program, fed: Value) -> None:
        self._limits: list[range] = []
        self._name = fed.name
        if not any(_sources(Lookup.match(op), fed) for op in program.global_block().ops):
            return
        self._program, copies = ir.clone(program)
        block = self._program.global_block()
        lookups = filter(None, map(Lookup.match, block.ops))
        found = [(each, ops) for each in lookups if (ops := _sources(each, copies.look_up(fed)))]
        self._limits = [rows_of(lookup) for lookup, _ in found]
        needed = set().union(*(ops for _, ops in found))
        indices = [lookup.index for lookup, _ in found]
        for op in reversed(block.ops):
            if op.id() not in needed:
                block.remove_op(op)
        with ir.appending_to(self._program):
            self._ranges = paddle.stack([paddle.stack([x.min(), x.max()]).astype("int64") for x in indices])
        self._workspace = scope.Workspace(paddle.CPUPlace())

    def __bool__(self) -> bool:
        return bool(self._limits)

    def __call__(self, arrays: np.ndarray, what: str = "an input") -> None:
        if not self._limits:
            return
        with using_paddle():
            ranges = self._workspace.run(self._program, {self._name: arrays}, self._ranges)
        for rows, ends in zip(self._limits, ranges.tolist(), strict=True):
            for index in ends:
                if index not in rows:
                    raise OutsideTable(
                        f"{what} looks up row {index} of a table whose rows are 0 to {rows[-1]}. Padding and "
                        "unknown tokens need a row of their own"
                    )


def rows_of(lookup: Lookup) -> range:
    """Other lookups than an embedding count a negative index from the end."""
    rows = lookup.source.shape[lookup.axis]
    return range(0 if ir.kind(lookup.op) == "embedding" else -rows, rows)


def _sources(lookup: Lookup | None, fed: Value) -> set[int]:
    """The ids of the ops that compute the index of a table from `fed`, and from no variable."""
    if not lookup or lookup.source.ndim != 2 or -1 in lookup.source.shape:
        return set()
    found: dict[int, Operation] = {}
    pending = [lookup.index.get_defining_op()]
    while pending:
        op = pending.pop()
        if op.id() not in found:
            found[op.id()] = op
            pending += [value.get_defining_op() for value in op.operands_source() if value.initialized()]
    start = fed.get_defining_op().id()
    others = (op for key, op in found.items() if key != start)
    if start not in found or any(op.name() in ir.VARIABLES or op.num_regions() for op in others):
        return set()
    return set(found)
