"""What lies between a transformer's matrix products. Mixed precision's casts go too.

before: product -> add bias -> gelu | relu6
after:  product -> plsc_activation

before: product -> add bias -> multiply by a scale -> multiply by stochastic depth -> add stream -> layer_norm
after:  product -> plsc_residual_norm, which gives the sum and its layer norm

All but the activation and the layer norm are optional.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import paddle

from passes import ir
from passes.ir import Operation, Value
from plsc.fusion import matching
from plsc.fusion.matching import Fusion, Graph, Left, Replaced, gradient_of
from plsc.kernels import operators

_MOST_GPU_WIDTH = 2048  # kMostWidth in kernels/tokens/cuda/tokens.cuh
_BRANCH = ("branch", "branch_bias", "branch_scale", "keep")


@dataclass
class Branch:
    """A value, and the ops behind it that have been taken off."""

    graph: Graph
    value: Value
    ops: list[Operation] = field(default_factory=list)

    def take_cast(self) -> None:
        """One from half precision to float32."""
        cast = self._inner("cast")
        if (
            cast
            and self.value.dtype == paddle.float32
            and cast.operand_source(0).dtype in matching.HALF_TYPES
        ):
            self._take(cast, cast.operand_source(0))

    def take(self, kind: str, fits: Callable[[Value, Value], bool]) -> Value | None:
        """An op of two inputs, one of which `fits` the other. Returns that one, in float32."""
        self.take_cast()
        op = self._inner(kind)
        if op is None:
            return None
        first, second = op.operands_source()
        for tokens, other in ((first, second), (second, first)):
            wide = matching.in_float32(other)
            is_plain = wide is not None and not matching.is_overwritten(wide)
            if is_plain and matching.are_alike(tokens, self.value) and fits(other, tokens):
                self._take(op, tokens)
                self.take_cast()
                return wide
        return None

    def _inner(self, kind: str) -> Operation | None:
        op = self.graph.inner_producer(self.value, kind)
        return None if op is None or matching.cuts_gradient(op) else op

    def _take(self, op: Operation, source: Value) -> None:
        self.ops.append(op)
        self.value = source


def is_row(row: Value, tokens: Value) -> bool:
    return row.shape == tokens.shape[-1:]


def _is_for_each_image(factor: Value, tokens: Value) -> bool:
    return factor.stop_gradient and factor.shape == [tokens.shape[0], *[1] * (tokens.ndim - 1)]


def find(graph: Graph) -> Iterator[Fusion | Left]:
    for op in graph.ops("gelu", "relu6"):
        yield _find_activation(graph, op)
    for op in graph.ops("layer_norm"):
        reason = _why_not_norm(graph, op)
        yield Left("layer norm(s)", reason) if reason else _find_residual_norm(graph, op)
    for op in graph.ops("add"):
        first, second = op.operands_source()
        streams = (operators.name_of(each.get_defining_op()) == "residual_norm" for each in (first, second))
        if any(streams) and matching.are_alike(first, second):
            yield Left("residual sum(s)", "no layer norm of all its tokens follows it")


def _why_not_tokens(graph: Graph, tokens: Value) -> str | None:
    if tokens.ndim != 3 or 0 in tokens.shape or -1 in tokens.shape[1:]:
        return "the kernels take [images, tokens, width], with the last two known"
    if tokens.dtype != paddle.float32 and ir.dtype_name(tokens.dtype) not in graph.here.half_types:
        return f"the kernels do not take {ir.dtype_name(tokens.dtype)}"
    if graph.here.kind == "GPU" and tokens.shape[-1] % matching.PACK:
        return f"the width is not a multiple of {matching.PACK}"
    return None


def _find_activation(graph: Graph, op: Operation) -> Fusion | Left:
    reason = _why_not_tokens(graph, op.operand_source(0))
    if op.attrs().get("approximate"):
        reason = "the kernels have only the exact GELU"
    if reason:
        return Left("activation(s)", reason)
    branch = Branch(graph, op.operand_source(0))
    bias = branch.take("add", is_row)
    if bias is None:
        return Left("activation(s)", graph.why_needed(op.operand_source(0)) or "no bias is added before it")
    ops = [*branch.ops, op]
    cast = graph.sole_reader(op.result(0), "cast")
    if cast and cast.result(0).dtype == branch.value.dtype:
        ops.append(cast)

    def write() -> Replaced:
        x = ir.cast(branch.value, ops[-1].result(0).dtype)
        (output,) = graph.here.call("activation", input=x, bias=bias, gelu=ir.kind(op) == "gelu")
        return [(ops[-1].result(0), output)]

    return Fusion(ops, op, write)


@gradient_of("activation")
def _differentiate_activation(
    op: Operation, given: dict[str, Any], by_results: list[Value | None]
) -> dict[str, Value]:
    by_input, by_bias = operators.call_beside(op, "activation_backward", **given, by_output=by_results[0])
    return {"input": by_input, "bias": by_bias}


def _why_not_norm(graph: Graph, op: Operation) -> str | None:
    stream, *parameters = op.operands_source()
    if reason := _why_not_tokens(graph, stream):
        return reason
    if op.attrs()["begin_norm_axis"] not in (2, -1):
        return "it normalises more than the last axis"
    if not all(each.initialized() and each.dtype == paddle.float32 for each in (stream, *parameters)):
        return "it lacks an input, a scale or a bias in float32"
    if graph.here.kind == "GPU" and stream.shape[-1] > _MOST_GPU_WIDTH:
        return f"it is wider than {_MOST_GPU_WIDTH}"
    if any(each.initialized() and not each.use_empty() for each in op.results()[1:]):
        return "other ops read its statistics"
    return None


@dataclass(frozen=True)
class _Sum:
    op: Operation
    stream: Value
    branch: Branch
    arguments: dict[str, Value | None]


def _find_residual_norm(graph: Graph, norm: Operation) -> Fusion:
    total = _find_sum(graph, norm)
    readers = _narrowing_readers(graph, norm.result(0))
    if readers and total and readers[-1].result(0).dtype != total.branch.value.dtype:
        readers = []
    write = partial(_write_residual_norm, graph, norm, total, readers)
    if total is None:
        return Fusion([norm, *readers], norm, write)
    return Fusion([norm, *readers, total.op, *total.branch.ops], total.op, write)


def _find_sum(graph: Graph, norm: Operation) -> _Sum | None:
    value, *parameters = norm.operands_source()
    op = value.get_defining_op()
    if (
        ir.kind(op) != "add"
        or value.persistable
        or matching.is_overwritten(value)
        or matching.cuts_gradient(op)
    ):
        return None
    # The operator stands where the sum did, so the norm's parameters must exist by then.
    if any(ir.producer(each) != "parameter" or matching.is_overwritten(each) for each in parameters):
        return None
    first, second = op.operands_source()
    if not matching.are_alike(first, second) or first.is_same(second):
        return None
    found = []
    for stream, added in ((first, second), (second, first)):
        branch = Branch(graph, added)
        keep = branch.take("multiply", _is_for_each_image)
        scale = branch.take("multiply", is_row)
        bias = branch.take("add", is_row)
        if stream.dtype == paddle.float32 and not matching.is_overwritten(branch.value):
            found.append(_Sum(op, stream, branch, {"keep": keep, "branch_scale": scale, "branch_bias": bias}))
    return max(found, key=lambda each: len(each.branch.ops), default=None)


def _narrowing_readers(graph: Graph, value: Value) -> list[Operation]:
    """If `value` is read in one half type alone: the casts that do so, after a reshape if there is one."""
    view = graph.sole_reader(value, "flatten", "reshape")
    if view and view.result(0).shape.count(-1) > 1:
        return []
    viewed = view.result(0) if view else value
    casts = ir.users(viewed)
    dtypes = {op.result(0).dtype if ir.kind(op) == "cast" else None for op in casts}
    if len(dtypes) != 1 or graph.why_needed(viewed, len(casts)) or any(map(matching.cuts_gradient, casts)):
        return []
    if ir.dtype_name(dtypes.pop()) not in graph.here.half_types:
        return []
    return [view, *casts] if view else casts


def _write_residual_norm(
    graph: Graph, norm: Operation, total: _Sum | None, readers: list[Operation]
) -> Replaced:
    tokens, scale, bias = norm.operands_source()
    outputs = [op.result(0) for op in readers if ir.kind(op) == "cast"] or [norm.result(0)]
    dtype = outputs[0].dtype
    given = {"stream": tokens}
    if total:
        given = {"stream": total.stream, "branch": ir.cast(total.branch.value, dtype), **total.arguments}
    summed, output, statistics = graph.here.call(
        "residual_norm",
        **given,
        scale=scale,
        bias=bias,
        epsilon=norm.attrs()["epsilon"],
        type=operators.FLOAT_TYPES.index(dtype),
    )
    matching.describe(statistics, [-1 if -1 in tokens.shape else tokens.shape[0] * tokens.shape[1], 2])
    summed.set_type(tokens.type())
    summed.stop_gradient = tokens.stop_gradient
    output.set_type(outputs[0].type())
    ir.set_shape(output, tokens.shape)
    output.stop_gradient = norm.result(0).stop_gradient
    if outputs[0].shape != tokens.shape:
        output = output.reshape(outputs[0].shape)
    replaced = [(old, output) for old in outputs]
    if total:
        replaced.append((tokens, summed))
    else:
        _pass_the_stream_through(graph, norm, summed)
    return replaced


def _pass_the_stream_through(graph: Graph, norm: Operation, copy: Value) -> None:
    """Later sums read the operator's copy of the stream. Its backward operator then adds their gradient."""
    stream = norm.operand_source(0)
    if matching.is_overwritten(stream):
        return
    for op in ir.users(stream):
        if ir.kind(op) == "add" and graph.order.get(op.id(), -1) > graph.order[norm.id()]:
            for slot in op.operands():
                if slot.source().is_same(stream):
                    slot.set_source(copy)


@gradient_of("residual_norm")
def _differentiate_residual_norm(
    op: Operation, given: dict[str, Any], by_results: list[Value | None]
) -> dict[str, Value]:
    summed, output, statistics = op.results()
    by_sum, by_output, _ = by_results
    branch = {name: given[name] for name in _BRANCH}
    if given["branch_scale"] is None:
        branch["branch"] = None  # so that its memory is freed in the forward pass
    results = operators.call_beside(
        op,
        "residual_norm_backward",
        sum=summed,
        statistics=statistics,
        scale=given["scale"],
        **branch,
        by_output=paddle.zeros_like(output) if by_output is None else by_output,
        by_sum=by_sum,
    )
    found = dict(zip(("stream", "scale", "bias", *_BRANCH[:3]), results, strict=True))
    if by_output is None:  # With a gradient of zero, weight decay would still move them.
        del found["scale"], found["bias"]
    return found
