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
        self._limits: tuple[range, ...] = ()
        self._name = fed.name
        if not any(_sources(op, fed) for op in ir.walk(program.global_block())):
            return
        self._program, copies = ir.clone(program)
        block = self._program.global_block()
        found = [(op, ops) for op in ir.walk(block) if (ops := _sources(op, copies.look_up(fed)))]
        indices, self._limits = zip(*filter(None, (_index_and_rows(op) for op, _ in found)), strict=True)
        needed = set().union(*(ops for _, ops in found))
        for outer in block.ops:
            if not outer.num_regions():
                continue
            for inner in outer.blocks():
                for op in [each for each in ir.walk(inner) if each.id() in needed]:
                    op.move_before(outer)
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


@using_paddle()
def put_negative_rows_outside(program: Program) -> None:
    """ONNX counts a negative token from the table's end. Beyond the end, its runtimes refuse it."""
    for op in list(ir.walk(program.global_block())):
        if (lookup := Lookup.match(op)) and ir.kind(op) == "embedding":
            with ir.inserting_before(op):
                index = lookup.index
                outside = paddle.where(index < 0, paddle.full_like(index, rows_of(lookup).stop), index)
            op.operand(lookup.index_slot).set_source(outside)


def rows_of(lookup: Lookup) -> range:
    """Other lookups than an embedding count a negative index from the end."""
    rows = lookup.source.shape[lookup.axis]
    return range(0 if ir.kind(lookup.op) == "embedding" else -rows, rows)


def _index_and_rows(op: Operation) -> tuple[Value, range] | None:
    if ir.kind(op) == "one_hot" and (count := ir.literal(op.operand_source(1))):
        return op.operand_source(0), range(int(count))
    if (lookup := Lookup.match(op)) and lookup.source.ndim == 2 and -1 not in lookup.source.shape:
        return lookup.index, rows_of(lookup)
    return None


def _sources(lookup: Operation, fed: Value) -> set[int]:
    """The ids of the ops that compute the index of a table from `fed`, and from no variable."""
    looked_up = _index_and_rows(lookup)
    if not looked_up:
        return set()
    found: dict[int, Operation] = {}
    pending = [looked_up[0]]
    while pending:
        op = pending.pop().get_defining_op()
        if not op:  # A loop carries it.
            return set()
        if op.id() not in found:
            found[op.id()] = op
            pending += [value for value in op.operands_source() if value.initialized()]
    start = fed.get_defining_op().id()
    others = (op for key, op in found.items() if key != start)
    if start not in found or any(op.name() in ir.VARIABLES or op.num_regions() for op in others):
        return set()
    return set(found)
