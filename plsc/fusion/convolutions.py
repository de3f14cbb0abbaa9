"""A CPU's convolutions.

before: conv2d | depthwise_conv2d -> add bias -> relu | relu6
after:  plsc_conv, whose gradient is plsc_conv_backward

The bias and the activation are optional.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import paddle

from passes import ir
from passes.ir import Operation, Value
from plsc.fusion import matching
from plsc.fusion.matching import Fusion, Graph, Left, Replaced, gradient_of
from plsc.kernels import operators

_CEILINGS = {"relu": math.inf, "relu6": 6.0}


def find(graph: Graph) -> Iterator[Fusion | Left]:
    for op in graph.ops("conv2d", "depthwise_conv2d"):
        if reason := _why_not(op):
            yield Left("convolution(s)", reason)
        else:
            chain = _chain_from(graph, op)
            yield Fusion(chain, chain[-1], partial(_write, graph, chain))


def _why_not(op: Operation) -> str | None:
    image = op.operand_source(0)
    attrs = op.attrs()
    if image.dtype != paddle.float32 or attrs["data_format"] != "NCHW" or 0 in image.shape:
        return "the kernels take float32 images in NCHW"
    if attrs["padding_algorithm"] == "SAME" or min(attrs["paddings"]) < 0:
        return "the kernels take neither SAME nor negative padding"
    return None


def _chain_from(graph: Graph, convolution: Operation) -> list[Operation]:
    chain = [convolution]
    add = _follower(graph, convolution, "add")
    if add and _is_bias(add.operand_source(1), convolution.result(0)):
        chain.append(add)
    if activation := _follower(graph, chain[-1], *_CEILINGS):
        chain.append(activation)
    return chain


def _follower(graph: Graph, op: Operation, *kinds: str) -> Operation | None:
    """The op of these kinds into which `op` can move, if it has `op`'s result as its first input."""
    if matching.cuts_gradient(op) or any(map(matching.is_overwritten, op.operands_source())):
        return None
    reader = graph.sole_reader(op.result(0), *kinds)
    if reader is None or not reader.operand_source(0).is_same(op.result(0)):
        return None
    # The gradient reads the output, so nothing may change that.
    return None if matching.is_overwritten(reader.result(0)) else reader


def _is_bias(value: Value, images: Value) -> bool:
    channels = images.shape[1]
    return value.dtype == paddle.float32 and value.shape in ([1, channels, 1, 1], [channels, 1, 1])


def _write(graph: Graph, chain: list[Operation]) -> Replaced:
    op = chain[0]
    add = next((each for each in chain if ir.kind(each) == "add"), None)
    last = ir.kind(chain[-1])
    attrs = op.attrs()
    paddings = [0, 0] if attrs["padding_algorithm"] == "VALID" else attrs["paddings"]
    if len(paddings) == 2:
        paddings = [paddings[0], paddings[0], paddings[1], paddings[1]]
    (output,) = graph.here.call(
        "conv",
        input=op.operand_source(0),
        filter=op.operand_source(1),
        bias=add.operand_source(1) if add else None,
        strides=attrs["strides"],
        paddings=paddings,
        dilations=attrs["dilations"],
        groups=attrs["groups"],
        relu=last in _CEILINGS,
        ceiling=_CEILINGS.get(last, math.inf),
    )
    return [(chain[-1].result(0), output)]


@gradient_of("conv")
def _differentiate(op: Operation, given: dict[str, Any], by_results: list[Value | None]) -> dict[str, Value]:
    by_input, by_filter, by_bias = operators.call_beside(
        op,
        "conv_backward",
        **given,
        output=op.result(0) if given["relu"] else None,
        by_output=by_results[0],
        for_input=not given["input"].stop_gradient,
        for_filter=not given["filter"].stop_gradient,
    )
    return {"input": by_input, "filter": by_filter, "bias": by_bias}
