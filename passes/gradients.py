"""Paddle's automatic differentiation, made fit to be called several times on one program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from passes import ir
from passes.ir import Operation, Value


def differentiate(outputs: Sequence[Value], inputs: Sequence[Value], upstream: Any = None) -> list[Value]:
    """None for an input that the outputs do not depend on. To later calls, the gradients are constants."""
    from paddle.autograd import ir_backward

    block, is_forward_only = outputs[0].block, paddle.core.is_forward_only
    ops, needed = block.ops, _ancestors(outputs)
    # In a program with an assignment Paddle visits every op, and a second visit to a branch crashes it.
    visited = [op for op in ops if not op.num_regions() or op.id() in needed]

    def needs_no_gradient(op: Operation) -> bool:
        """Paddle asks for the gradient of an earlier gradient op if one of that op's results is absent."""
        return is_forward_only(op) or all(each.stop_gradient for each in op.results() if each.initialized())

    with (
        ir.replaced(ir_backward, "parent_total_ops", lambda _: visited),
        ir.replaced(paddle.core, "is_forward_only", needs_no_gradient),
    ):
        found = ir_backward.grad(list(outputs), list(inputs), upstream, allow_unused=True)
    for op in block.ops[len(ops) :]:
        for result in op.results():
            if result.initialized():
                result.stop_gradient = True
    return found


def _ancestors(outputs: Sequence[Value]) -> set[int]:
    """The ops that a gradient can reach from `outputs`, and those that write in place to what they read."""
    found: set[int] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if not value.initialized() or value.get_defining_op() is None:
            continue
        writers = [op for op in ir.users(value) if ir.kind(op) in ("assign_out_", "array_write_")]
        passes_on = not value.stop_gradient or ir.producer(value) in (
            "combine",
            "split",
        )  # lists have no flag
        for op in map(ir.outermost, [value.get_defining_op(), *writers] if passes_on else writers):
            if op.id() not in found:
                found.add(op.id())
                inner = [each for block in op.blocks() for each in ir.walk(block)] if op.num_regions() else []
                pending += [source for each in (op, *inner) for source in each.operands_source()]
    return found
