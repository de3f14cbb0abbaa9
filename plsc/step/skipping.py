"""Skipping a step whose loss or gradients are not finite.

    before: update ops
    after:  if applies { update ops }, and running statistics put back on overflow

Paddle's own way is to zero the gradients, after which momentum and decay still move every weight.
"""

from collections.abc import Sequence

import paddle
from paddle.base.libpaddle import pir

from passes import ir
from passes.ir import Operation, Program, Value
from passes.report import Census, Report

_NORMS = ("batch_norm_", "sync_batch_norm_")


def running_statistics(program: Program) -> list[Value]:
    """The means and variances that the forward pass overwrites."""
    norms = [op for op in program.global_block().ops if ir.kind(op) in _NORMS]
    training = [op for op in norms if not op.attrs()["is_test"] and not op.attrs()["use_global_stats"]]
    found = [ir.operand(op, name) for op in training for name in ("mean", "variance")]
    return list({hash(value): value for value in found}.values())


def snapshot(program: Program, variables: Sequence[Value]) -> list[Value]:
    """Copies of the variables from before the program's first use of each."""
    order, copies = ir.positions(program), []
    for variable in variables:
        with ir.inserting_before(min(ir.users(variable), key=lambda op: order[op.id()])):
            copies.append(paddle.assign(variable.detach()))
    return copies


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


def skip_on_overflow_pass(
    program: Program, applies: Value, overflow: Value, statistics: Sequence[Value], copies: Sequence[Value]
) -> Report:
    """Everything behind the op that computes `applies` is the update."""
    census, update = Census(program), ops_after(applies)
    run_only_if(applies, update)
    marker = paddle.assign(overflow)
    for variable, copy in zip(statistics, copies, strict=True):
        ir.ops.assign_out_(copy, variable)
    run_only_if(marker, ops_after(marker))
    return census.report("skip_on_overflow_pass", "step", f"{len(update)} ops run only if all is finite")
