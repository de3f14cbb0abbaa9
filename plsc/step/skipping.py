"""Skipping a step whose loss or gradients are not finite.

    before: update ops
    after:  if applies { update ops }, and running statistics put back on overflow

Paddle's own way is to zero the gradients, after which momentum and decay still move every weight.
"""

import math
from collections.abc import Sequence

import paddle
from paddle.base.libpaddle import pir

from passes import ir
from passes.ir import Operation, Program, Value
from passes.report import Census, Report
from plsc import device

_NORMS = ("batch_norm_", "sync_batch_norm_")


def running_statistics(program: Program) -> list[Value]:
    """The means and variances that the forward pass overwrites."""
    norms = [op for op in program.global_block().ops if ir.kind(op) in _NORMS]
    training = [op for op in norms if not op.attrs()["is_test"] and not op.attrs()["use_global_stats"]]
    found = [ir.operand(op, name) for op in training for name in ("mean", "variance")]
    return list({value.hash(): value for value in found}.values())


class Snapshot:
    """Variables of one dimension as they were before the program used any: one copy for each dtype."""

    def __init__(self, program: Program, variables: Sequence[Value]) -> None:
        order = ir.positions(program)
        dtypes = dict.fromkeys(variable.dtype for variable in variables)
        self._groups = [[each for each in variables if each.dtype == dtype] for dtype in dtypes]
        self._copies = []
        for group in self._groups:
            users = [op for variable in group for op in ir.users(variable)]
            with ir.inserting_before(min(users, key=lambda op: order[op.id()])):
                self._copies.append(paddle.concat(group))

    def current(self) -> list[Value]:
        return [paddle.concat(group) for group in self._groups]

    def restore(self) -> None:
        for group, copy in zip(self._groups, self._copies, strict=True):
            parts = paddle.split(copy, [variable.shape[0] for variable in group])
            for variable, part in zip(group, parts, strict=True):
                ir.ops.assign_out_(part, variable)


def on_host(values: Sequence[Value]) -> list[Value]:
    """Small values where a branch or a fetch can read them, in one copy: the step's one wait for a GPU."""
    joined = paddle.concat([value.astype("float32").reshape([-1]) for value in values])
    parts = paddle.split(device.current().download(joined), [math.prod(value.shape) for value in values])
    return [part.astype(value.dtype).reshape(value.shape) for part, value in zip(parts, values, strict=True)]


def ops_after(marker: Value) -> list[Operation]:
    ops = marker.block.ops
    return [op for op in ops[ops.index(marker.get_defining_op()) + 1 :] if op.name() not in ir.VARIABLES]


def run_only_if(condition: Value, ops: Sequence[Operation]) -> None:
    """Move the ops, whose results nothing else uses, into a branch at the end of the program."""
    if not ops:
        return
    branch = pir.build_if_op(condition)
    for block in (branch.true_block(), branch.false_block()):
        with block:
            pir.cf_yield([])
    end = branch.true_block().ops[-1]
    for op in ops:
        op.move_before(end)


def skip_on_overflow_pass(program: Program, applies: Value, overflow: Value, snapshot: Snapshot) -> Report:
    """Everything behind the op that computes `applies` is the update."""
    census, update = Census(program), ops_after(applies)
    run_only_if(applies, update)
    marker = paddle.assign(overflow)
    snapshot.restore()
    run_only_if(marker, ops_after(marker))
    return census.report("skip_on_overflow_pass", "step", f"{len(update)} ops run only if all is finite")
