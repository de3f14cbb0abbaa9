"""Paddle's automatic differentiation, adapted so that it can be called several times on one program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle

from passes import ir
from passes.ir import Operation, Value

# The gradients of ops that Paddle has none for, by the op's kind. A rule gets the op and its results'
# gradients, writes the backward ops, and returns its operands' gradients.
# In both lists, None stands for zero.
RULES: dict[str, Callable[[Operation, list[Value | None]], list[Value | None]]] = {}


def differentiate(outputs: Sequence[Value], inputs: Sequence[Value], upstream: Any = None) -> list[Value]:
    """The gradient of each input, or None if no output depends on it. Later calls see them as constants."""
    from paddle.autograd import ir_backward

    block = outputs[0].block
    is_forward_only = paddle.core.is_forward_only
    ops = block.ops
    needed = _ancestors(outputs)
    # In a program with an assignment Paddle visits every op, and a second visit to a branch crashes it.
    visited = [op for op in ops if not op.num_regions() or op.id() in needed]

    def needs_no_gradient(op: Operation) -> bool:
        """Paddle asks for the gradient of an earlier gradient op if one of that op's results is absent."""
        return is_forward_only(op) or all(each.stop_gradient for each in op.results() if each.initialized())

    with (
        ir.replaced(ir_backward, "parent_total_ops", lambda _: visited),
        ir.replaced(paddle.core, "is_forward_only", needs_no_gradient),
        _with_rules(ir_backward),
    ):
        found = ir_backward.grad(list(outputs), list(inputs), upstream, allow_unused=True)
    for op in block.ops[len(ops) :]:
        for result in op.results():
            if result.initialized():
                result.stop_gradient = True
    return found


@contextlib.contextmanager
def _with_rules(ir_backward: Any) -> Iterator[None]:
    core = paddle.framework.core
    has_vjp = ir_backward.op_has_vjp
    call_vjp = core.call_vjp
    semantics = ir_backward.get_grad_semantic_info

    def takes_gradients(op: Operation) -> list[bool]:
        if ir.kind(op) in RULES:
            return [each.initialized() for each in op.operands_source()]
        return semantics(op)

    def backward(op: Operation, inputs: Any, outputs: Any, by_outputs: Any, unwanted: Any) -> Any:
        if ir.kind(op) not in RULES:
            return call_vjp(op, inputs, outputs, by_outputs, unwanted)
        by_results = [None if _is_zero(each) else each for (each,) in by_outputs]
        if all(each is None for each in by_results):
            return [[None] for _ in unwanted]
        found = RULES[ir.kind(op)](op, by_results)
        given = [gradient for gradient, takes in zip(found, takes_gradients(op), strict=True) if takes]
        return [[None if stops else gradient] for gradient, (stops,) in zip(given, unwanted, strict=True)]

    with (
        ir.replaced(ir_backward, "op_has_vjp", lambda op: ir.kind(op) in RULES or has_vjp(op)),
        ir.replaced(ir_backward, "get_grad_semantic_info", takes_gradients),
        ir.replaced(core, "call_vjp", backward),
    ):
        yield


def _is_zero(gradient: Value | None) -> bool:
    """Paddle makes zeros for a result that has no gradient, and removes them again if nothing reads them."""
    if gradient is None or not gradient.initialized():
        return True
    op = gradient.get_defining_op()
    return ir.kind(op) == "full_like" and ir.literal(op.operand_source(1)) == 0


def _ancestors(outputs: Sequence[Value]) -> set[int]:
    """The ops that a gradient can reach from `outputs`, and those that write in place to what they read."""
    found: set[int] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if not value.initialized() or value.get_defining_op() is None:
            continue
        writers = [op for op in ir.users(value) if ir.kind(op) in ("assign_out_", "array_write_")]
        is_list = ir.producer(value) in ("combine", "split")  # A list has no `stop_gradient` of its own.
        passes_on = not value.stop_gradient or is_list
        for op in map(ir.outermost, [value.get_defining_op(), *writers] if passes_on else writers):
            if op.id() not in found:
                found.add(op.id())
                inner = [each for block in op.blocks() for each in ir.walk(block)] if op.num_regions() else []
                pending += [source for each in (op, *inner) for source in each.operands_source()]
    return found
