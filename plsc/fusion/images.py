"""Batch norm with what follows it. kernels/batch_norm/operators.h says which forms each device has.

before: batch_norm_ -> add -> relu | prelu -> pool2d
after:  plsc_batch_norm, whose gradient is plsc_batch_norm_backward

On a CPU, a chain may also begin at its activation or its pooling.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import paddle

from passes import ir
from passes.ir import Operation, Value
from plsc.fusion import matching
from plsc.fusion.matching import Fusion, Graph, Left, Replaced, gradient_of
from plsc.kernels import operators

# A chain has at most one op of each rank, in this order.
_RANKS = {"batch_norm_": 0, "add": 1, "relu": 2, "prelu": 2, "pool2d": 3}
_LAYERS = ("input", "scale", "bias", "shortcut", "slope")
_FORM = ("from_batch", "relu", "pool", "ceil_mode")


@dataclass(frozen=True)
class _Form:
    """What a device's kernels cover."""

    layout: str
    dtypes: tuple[Any, ...]
    pack: int  # the channels are a multiple of it
    is_general: bool  # It pools, takes running statistics, and can do without a norm.
    description: str


_FORMS = {
    "CPU": _Form("NCHW", (paddle.float32,), 1, True, "float32 images in NCHW"),
    "GPU": _Form("NHWC", matching.HALF_TYPES, matching.PACK, False, "float16 or bfloat16 images in NHWC"),
}


def find(graph: Graph) -> Iterator[Fusion | Left]:
    form = _FORMS[graph.here.kind]
    if graph.here.planned_half:
        form = replace(form, dtypes=(paddle.float32,))
    # Backwards, so that the later of two norms takes their sum. The earlier one's output exists by then.
    for norm in reversed(graph.ops("batch_norm_")):
        if reason := _why_not_norm(norm, form):
            yield Left("batch norm(s)", reason)
        else:
            yield _fusion(graph, _chain_from(graph, norm, form))
    if form.is_general:
        yield from _chains_without_a_norm(graph, form)
    yield from _layers_left(graph, form)


def _chains_without_a_norm(graph: Graph, form: _Form) -> Iterator[Fusion]:
    for kind in ("prelu", "relu", "pool2d"):
        for op in graph.ops(kind):
            if _why_not_image(op, form) or _why_not_layer(op, form):
                continue
            chain = _chain_from(graph, op, form)
            if kind != "relu" or len(chain) > 1:  # Paddle's own ReLU is as fast as memory allows.
                yield _fusion(graph, chain)


def _layers_left(graph: Graph, form: _Form) -> Iterator[Left]:
    names = {"add": "residual sum(s)", "prelu": "PReLU(s)", "relu": "ReLU(s)"}
    for op in graph.ops(*names):
        inputs = op.operands_source()[: 2 if ir.kind(op) == "add" else 1]
        fused = [each for each in inputs if operators.name_of(each.get_defining_op()) == "batch_norm"]
        if fused:
            reason = _why_not_layer(op, form) or graph.why_needed(fused[0])
            yield Left(names[ir.kind(op)], reason or "it cannot join the operator before it")
        elif ir.kind(op) == "prelu":
            yield Left(names["prelu"], _why_not_layer(op, form) or "it does not follow a native batch norm")


def _why_not_image(op: Operation, form: _Form) -> str | None:
    image = op.operand_source(0)
    layout = op.attrs().get("data_format", form.layout)
    if image.ndim != 4 or 0 in image.shape or image.dtype not in form.dtypes or layout != form.layout:
        return f"the kernels take {form.description}"
    channels = image.shape[form.layout.index("C")]
    if channels < 0:
        return "the number of channels is not known"
    return f"the channels are not a multiple of {form.pack}" if channels % form.pack else None


def _why_not_norm(op: Operation, form: _Form) -> str | None:
    if reason := _why_not_image(op, form):
        return reason
    image, *parameters = op.operands_source()
    attrs = op.attrs()
    if not all(each.initialized() and each.dtype == paddle.float32 for each in parameters):
        return "it lacks a scale or a bias in float32"
    if max(size for axis, size in zip(form.layout, image.shape, strict=True) if axis != "C") < 2:
        return "it may get one value for each channel, which Paddle leaves unnormalised"
    if attrs["is_test"] and attrs["trainable_statistics"]:
        return "its forward pass takes the batch's statistics, and its gradient the running ones"
    if not (form.is_general or ir.takes_batch_statistics(op)):
        return "it is frozen, and the kernels take only the batch's statistics"
    if any(each.initialized() and not each.use_empty() for each in op.results()[1:]):
        return "other ops read its statistics"
    return None


def _why_not_layer(op: Operation, form: _Form) -> str | None:
    kind = ir.kind(op)
    attrs = op.attrs()
    if kind == "add":
        first, second = op.operands_source()
        if not matching.are_alike(first, second) or first.dtype != second.dtype:
            return "its two inputs differ in shape or type"
        if matching.is_overwritten(first) or matching.is_overwritten(second):
            return "one of its inputs is overwritten"
    if kind == "prelu":
        by_channel = attrs["mode"] == "channel" and attrs["data_format"] == form.layout
        if not (by_channel or attrs["mode"] == "all") or matching.in_float32(op.operand_source(1)) is None:
            return f"the kernels take one float32 slope, or one for each channel of {form.description}"
    if kind == "pool2d" and not (form.is_general and _halves_by_maximum(op)):
        return "the kernels do not pool like this"
    return None


def _halves_by_maximum(pool: Operation) -> bool:
    attrs = pool.attrs()
    window = pool.operand_source(1).get_defining_op()
    return (
        attrs["pooling_type"] == "max"
        and attrs["data_format"] == "NCHW"
        and ir.kind(window) == "full_int_array"
        and window.attrs()["value"] == [2, 2]
        and attrs["strides"] == [2, 2]
        and attrs["padding_algorithm"] == "EXPLICIT"
        and not (any(attrs["paddings"]) or attrs["adaptive"] or attrs["global_pooling"])
    )


def _chain_from(graph: Graph, first: Operation, form: _Form) -> list[Operation]:
    chain = [first]
    while True:
        last = chain[-1]
        later = [kind for kind, rank in _RANKS.items() if rank > _RANKS[ir.kind(last)]]
        op = graph.sole_reader(last.result(0), *later)
        if op is None or _why_not_layer(op, form) or not _can_wait(graph, first, op):
            return chain
        if ir.kind(op) != "add" and not op.operand_source(0).is_same(last.result(0)):
            return chain
        if matching.cuts_gradient(last):
            return chain
        chain.append(op)


def _can_wait(graph: Graph, first: Operation, until: Operation) -> bool:
    """Whether the chain's first op gives the same results if it runs as late as its last."""
    if matching.is_overwritten(first.operand_source(0)):
        return False
    statistics = first.operands_source()[1:3] if ir.kind(first) == "batch_norm_" else []
    others = [op for each in statistics for op in ir.users(each) if op.id() != first.id()]
    if not others:
        return True
    order = ir.positions(graph.program)
    return not any(order[first.id()] < order.get(op.id(), -1) < order[until.id()] for op in others)


def _fusion(graph: Graph, chain: list[Operation]) -> Fusion:
    return Fusion(chain, chain[-1], partial(_write, graph, chain))


def _write(graph: Graph, chain: list[Operation]) -> Replaced:
    by_kind = {ir.kind(op): op for op in chain}
    image = chain[0].operand_source(0)
    channels = image.shape[_FORMS[graph.here.kind].layout.index("C")]
    given = {"input": image, "from_batch": False, "momentum": 0.0, "epsilon": 0.0}
    if norm := by_kind.get("batch_norm_"):
        given["running_mean"] = ir.operand(norm, "mean")
        given["running_variance"] = ir.operand(norm, "variance")
        given["scale"] = ir.operand(norm, "scale")
        given["bias"] = ir.operand(norm, "bias")
        given["from_batch"] = ir.takes_batch_statistics(norm)
        given["momentum"] = norm.attrs()["momentum"]
        given["epsilon"] = norm.attrs()["epsilon"]
    if add := by_kind.get("add"):
        (given["shortcut"],) = (
            each for each in add.operands_source() if not each.is_same(chain[0].result(0))
        )
    if prelu := by_kind.get("prelu"):
        slope: Value = matching.in_float32(prelu.operand_source(1))
        given["slope"] = slope if slope.shape == [channels] else slope.reshape([-1]).expand([channels])
    pool = by_kind.get("pool2d")
    output, statistics, *running = graph.here.call(
        "batch_norm",
        **given,
        relu="relu" in by_kind,
        pool=pool is not None,
        ceil_mode=pool is not None and pool.attrs()["ceil_mode"],
    )
    matching.describe(statistics, [2, channels])
    if norm:
        for each in running:
            each.stop_gradient = True
    return [(chain[-1].result(0), output)]


@gradient_of("batch_norm")
def _differentiate(op: Operation, given: dict[str, Any], by_results: list[Value | None]) -> dict[str, Value]:
    arguments = {name: given[name] for name in (*_LAYERS, *_FORM)}
    ends_with_the_sum = given["slope"] is None and not given["relu"] and not given["pool"]
    if ends_with_the_sum:
        arguments["shortcut"] = None
    results = operators.call_beside(
        op, "batch_norm_backward", **arguments, statistics=op.result(1), by_output=by_results[0]
    )
    found = dict(zip(_LAYERS, results, strict=True))
    if ends_with_the_sum:
        found["shortcut"] = by_results[0]
    return found
