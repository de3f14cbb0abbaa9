"""Each ONNX op that is translated, as steps of an `OnnxNet`."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx

from plsc.convert.translation import norms, windows
from plsc.convert.translation.node import Node, Unsupported
from plsc.convert.translation.steps import Operand, Steps, Varying

Translator = Callable[[Steps, Node], Varying | list[Varying]]


def _each(name: str, **keywords: tuple[str, float]) -> Translator:
    """`keywords` gives each of the step's keywords its attribute and that one's default."""

    def translate(steps: Steps, node: Node) -> Varying:
        values = {own: node.get(attribute, default) for own, (attribute, default) in keywords.items()}
        return steps.each(name, node.x, **values)

    return translate


def _combined(name: str, trains: bool = False) -> Translator:
    def translate(steps: Steps, node: Node) -> Varying:
        operands = node.inputs if len(node.inputs) < 3 else sorted(node.inputs, key=_is_constant)
        return reduce(lambda total, each: steps.combined(name, total, each, trains=trains), operands)

    return translate


def _is_constant(x: Operand) -> bool:
    return isinstance(x, np.ndarray)


def _not(translate: Any) -> Translator:
    return lambda steps, node: steps.each("logical_not", translate(steps, node))


def _power(steps: Steps, node: Node) -> Varying:
    base, exponent = node.inputs
    is_root = _is_constant(exponent) and exponent.size == 1 and exponent.item() == 0.5
    return steps.each("sqrt", base) if is_root else steps.combined("pow", base, exponent)


def _cast(steps: Steps, node: Node) -> Varying:
    kind = onnx.helper.tensor_dtype_to_np_dtype(node.get("to", onnx.TensorProto.FLOAT))
    if kind.kind != "f":
        raise Unsupported(f"makes {kind} numbers of the image")
    return steps.each("float", node.x)


def _clip(steps: Steps, node: Node) -> Varying:
    low = np.nan_to_num(np.float32(node.get("min", -np.inf, at=1))).item()
    high = np.nan_to_num(np.float32(node.get("max", np.inf, at=2))).item()
    if low == 0 and high == 6:
        return steps.each("relu6", node.x)
    return steps.each("clip", node.x, min=low, max=high)


def _prelu(steps: Steps, node: Node) -> Varying:
    x = node.x
    slope = node.constant(1)
    by_channel = x.ndim > 1 and slope.ndim >= x.ndim - 1 and slope.size == slope.shape[1 - x.ndim]
    if x.ndim in (2, 4) and (slope.size == 1 or by_channel):
        return steps.along("prelu", x, [], x.shape, steps.constant(slope.ravel()))
    below = steps.combined("mul", steps.each("relu", steps.each("neg", x)), slope)
    return steps.combined("sub", steps.each("relu", x), below)


def _matmul(steps: Steps, node: Node) -> Varying:
    first, second = node.inputs
    return steps.product(
        first.reshape((1, *first.shape)) if first.ndim == 1 else first,
        second.reshape((*second.shape, 1)) if second.ndim == 1 else second,
    )


def _gemm(steps: Steps, node: Node) -> Varying:
    first, second = node.inputs[:2]
    if node.get("transA"):
        first = _transposed_matrix(steps, first)
    if node.get("transB"):
        second = _transposed_matrix(steps, second)
    result = _times(steps, steps.product(first, second), node.get("alpha", 1.0))
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    if bias is not None:
        result = steps.combined("add", result, _times(steps, bias, node.get("beta", 1.0)))
    return result


def _transposed_matrix(steps: Steps, x: Any) -> Any:
    return x.T if _is_constant(x) else steps.transposed(x, [1, 0])


def _times(steps: Steps, x: Any, factor: float) -> Any:
    if factor == 1:
        return x
    return x * factor if _is_constant(x) else steps.combined("mul", x, np.array(factor))


def _slice(steps: Steps, node: Node) -> Varying:
    x = node.x
    starts = node.get("starts", at=1)
    ends = node.get("ends", at=2)
    axes = node.get("axes", range(len(starts)), 3)
    strides = node.get("steps", [1] * len(starts), 4)
    for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
        indices = range(x.shape[axis])[slice(*bounds)]
        if not indices:
            raise Unsupported("gives an empty tensor")
        x = steps.taken(x, axis % x.ndim, indices)
    return x


def _split(steps: Steps, node: Node) -> list[Varying]:
    axis = node.axis(0)
    ends = np.cumsum([shape[axis] for shape in node.shapes])
    return [steps.taken(node.x, axis, part) for part in np.split(np.arange(ends[-1]), ends[:-1])]


def _gather(steps: Steps, node: Node) -> Varying:
    return steps.taken(node.x, node.axis(0), node.constant(1).ravel() % node.x.shape[node.axis(0)])


def _repeated(steps: Steps, node: Node) -> Varying:
    """Expand and Tile."""
    x = node.x.reshape((1,) * (len(node.shape) - node.x.ndim) + node.x.shape)
    for axis, size in enumerate(node.shape):
        x = steps.taken(x, axis, np.arange(size) % x.shape[axis])
    return x


def _same(steps: Steps, node: Node) -> Varying:
    return node.x


# A translator's result is given the shape that onnxruntime found, so an op that only reshapes needs no step.
OPS: dict[str, Translator] = {
    **dict.fromkeys(("Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _same),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **{
        op: _each(op.lower())
        for op in (
            *("Abs", "Cos", "Erf", "Exp", "IsNaN", "Log", "Neg", "Reciprocal", "Sin", "Sqrt"),
            *("HardSwish", "Relu", "Sigmoid", "Softplus", "Tanh"),
        )
    },
    "Not": _each("logical_not"),
    "Elu": _each("elu", alpha=("alpha", 1.0)),
    "Selu": lambda steps, node: _times(
        steps, steps.each("elu", node.x, alpha=node.get("alpha", 1.6732632)), node.get("gamma", 1.050701)
    ),
    "LeakyRelu": _each("leaky_relu", negative_slope=("alpha", 0.01)),
    "HardSigmoid": _each("hardsigmoid", slope=("alpha", 0.2), offset=("beta", 0.5)),
    "Gelu": lambda steps, node: steps.each("gelu", node.x, approximate=node.get("approximate") == "tanh"),
    "Mish": lambda steps, node: steps.combined(
        "mul", node.x, steps.each("tanh", steps.each("softplus", node.x))
    ),
    "Clip": _clip,
    "PRelu": _prelu,
    **{op: _combined(op.lower(), trains=True) for op in ("Add", "Sub", "Mul")},
    "Sum": _combined("add", trains=True),
    "Div": _combined("truediv"),
    "Pow": _power,
    "Max": _combined("maximum"),
    "Min": _combined("minimum"),
    "Equal": _combined("equal"),
    "Greater": _combined("greater_than"),
    "Less": _combined("less_than"),
    "GreaterOrEqual": _not(_combined("less_than")),
    "LessOrEqual": _not(_combined("greater_than")),
    "Where": lambda steps, node: steps.combined("where", *node.inputs, trains=False),
    "Conv": windows.conv,
    **dict.fromkeys(("MaxPool", "AveragePool"), windows.pool),
    "GlobalAveragePool": lambda steps, node: steps.reduced("mean", node.x, range(2, node.x.ndim)),
    "GlobalMaxPool": lambda steps, node: steps.reduced("max", node.x, range(2, node.x.ndim)),
    **{f"Reduce{kind}": norms.reduction for kind in ("Mean", "Sum", "Max", "L1", "L2", "SumSquare")},
    "BatchNormalization": norms.batch_norm,
    "LayerNormalization": norms.layer_norm,
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), norms.group_norm),
    "RMSNormalization": norms.rms_norm,
    "LpNormalization": norms.lp_norm,
    "Softmax": norms.softmax,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Transpose": lambda steps, node: steps.transposed(node.x, node.get("perm", range(node.x.ndim)[::-1])),
    "Concat": lambda steps, node: steps.joined(node.inputs, node.axis(0), node.shape),
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    **dict.fromkeys(("Expand", "Tile"), _repeated),
    "Pad": windows.pad,
    **dict.fromkeys(("Resize", "Upsample"), windows.resize),
}
