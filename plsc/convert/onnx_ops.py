"""Each ONNX op that is translated, as steps of an `OnnxNet`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx

from plsc.convert.onnx_files import open_session
from plsc.convert.onnx_probing import Shape
from plsc.convert.onnx_steps import Operand, Steps, Varying


class Unsupported(Exception):
    """A form of a known op. The text continues "the op ..."."""


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    inputs: list[Any]  # an `Operand`, or None for one that is left out
    shapes: list[Shape]  # of its results
    opset: int

    @property
    def x(self) -> Varying:
        if not isinstance(self.inputs[0], Varying):
            raise Unsupported("gets the image in another input than its first")
        return self.inputs[0]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def get(self, name: str, default: Any = None, at: int | None = None) -> Any:
        """An attribute, or the constant input number `at` that it became in later opsets."""
        if at is not None and (values := self.constant(at)) is not None:
            return values.tolist()
        for each in self.proto.attribute:
            if each.name == name:
                value = onnx.helper.get_attribute_value(each)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def constant(self, at: int) -> Any:
        value = self.inputs[at] if at < len(self.inputs) else None
        if isinstance(value, Varying):
            raise Unsupported(f"has an input, number {at + 1}, that depends on the image")
        return value

    def axis(self, default: int) -> int:
        return self.get("axis", default) % len(self.inputs[0].shape)


Translator = Callable[[Steps, Node], Varying | list[Varying]]


def _each(name: str, **keywords: tuple[str, float]) -> Translator:
    """`keywords` gives each of the step's keywords its attribute and that one's default."""
    return lambda steps, node: steps.each(
        name, node.x, **{own: node.get(*at) for own, at in keywords.items()}
    )


def _combined(name: str, trains: bool = False) -> Translator:
    def translate(steps: Steps, node: Node) -> Varying:
        operands = node.inputs if len(node.inputs) < 3 else sorted(node.inputs, key=_is_constant)
        return reduce(lambda total, each: steps.combined(name, total, each, trains=trains), operands)

    return translate


def _is_constant(x: Operand) -> bool:
    return isinstance(x, np.ndarray)


def _not(translate: Any) -> Translator:
    return lambda steps, node: steps.each("logical_not", translate(steps, node))


def _cast(steps: Steps, node: Node) -> Varying:
    kind = onnx.helper.tensor_dtype_to_np_dtype(node.get("to", onnx.TensorProto.FLOAT))
    if kind.kind != "f":
        raise Unsupported(f"makes {kind} numbers of the image")
    return steps.each("float", node.x)


def _clip(steps: Steps, node: Node) -> Varying:
    low, high = (
        np.nan_to_num(np.float32(node.get(name, end, at))).item()
        for name, end, at in (("min", -np.inf, 1), ("max", np.inf, 2))
    )
    return (
        steps.each("relu6", node.x)
        if (low, high) == (0, 6)
        else steps.each("clip", node.x, min=low, max=high)
    )


def _prelu(steps: Steps, node: Node) -> Varying:
    x, slope = node.x, node.constant(1)
    by_channel = slope.ndim >= x.ndim - 1 > 0 and slope.size == slope.shape[1 - x.ndim]
    if x.ndim in (2, 4) and (slope.size == 1 or by_channel):
        return steps.along("prelu", x, [], x.shape, steps.constant(slope.ravel()))
    below = steps.combined("mul", steps.each("relu", steps.each("neg", x)), slope)
    return steps.combined("sub", steps.each("relu", x), below)


@dataclass(frozen=True)
class _Window:
    """A convolution's or a pooling's, in two dimensions. One over a sequence gets a height of 1."""

    x: Varying
    result: Shape
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]  # top, bottom, left, right
    overhang: list[int]  # what `ceil_mode` adds below and on the right

    @classmethod
    def of(cls, node: Node, kernel: Sequence[int]) -> "_Window":
        if (rank := len(kernel)) > 2:
            raise Unsupported(f"works in {rank} dimensions")

        def both(values: Sequence[int], other: int) -> np.ndarray:
            return np.array([other] * (2 - rank) + list(values))

        old, new, size = (both(each, 1) for each in (node.x.shape[2:], node.shape[2:], kernel))
        strides, dilations = (both(node.get(name, [1] * rank), 1) for name in ("strides", "dilations"))
        needed = np.maximum((new - 1) * strides + (size - 1) * dilations + 1 - old, 0)
        listed, mode = node.get("pads", [0] * 2 * rank), node.get("auto_pad", "NOTSET")
        before, after = both(listed[:rank], 0), both(listed[rank:], 0)
        if mode.startswith("SAME"):
            before = (needed + (mode == "SAME_LOWER")) // 2
            after = needed - before
        lists = (
            size,
            strides,
            dilations,
            np.stack([before, after], 1).ravel(),
            (needed - before - after).clip(0),
        )
        x = node.x.reshape((*node.x.shape[:2], *old.tolist()))
        return cls(x, (*node.shape[:2], *new.tolist()), *(each.tolist() for each in lists))


def _conv(steps: Steps, node: Node) -> Varying:
    weight, bias = node.constant(1), node.constant(2)
    window = _Window.of(node, weight.shape[2:])
    tensors = steps.constant(weight.reshape(*weight.shape[:2], *window.kernel)), _optional(steps, bias)
    settings = {"stride": window.strides, "padding": window.pads, "dilation": window.dilations}
    return steps.along(
        "conv2d", window.x, [], window.result, *tensors, **settings, groups=node.get("group", 1)
    )


def _optional(steps: Steps, values: np.ndarray | None) -> int | None:
    return None if values is None else steps.constant(values.ravel())


def _pool(steps: Steps, node: Node) -> Varying:
    window, is_max = _Window.of(node, node.get("kernel_shape")), node.proto.op_type == "MaxPool"
    if window.dilations != [1, 1]:
        raise Unsupported("has dilations")
    x, (top, bottom, left, right) = window.x, window.pads
    settings = {"kernel_size": window.kernel, "stride": window.strides}
    counts_pads, name = bool(node.get("count_include_pad")), "max_pool2d" if is_max else "avg_pool2d"
    if (top, left) == (bottom, right) and not any(window.overhang) and (is_max or not counts_pads):
        return steps.along(name, x, [], window.result, **settings, padding=[top, left])
    widths = [(0, 0), (0, 0), (top, bottom + window.overhang[0]), (left, right + window.overhang[1])]
    pooled = steps.along(
        name, _padded(steps, x, widths, -6e4 if is_max else 0.0), [], window.result, **settings
    )
    if is_max:
        return pooled
    shares = []  # of each window's places, along one axis, that the mean counts
    for axis, pads in enumerate(((top, bottom), (left, right))):
        counted = np.pad(np.ones(x.shape[2 + axis]), pads, constant_values=counts_pads)
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(counted, (0, window.overhang[axis])), window.kernel[axis]
        )
        shares.append(windows[:: window.strides[axis]].mean(axis=1))
    return steps.combined("truediv", pooled, np.outer(*shares), trains=False)


def _padded(steps: Steps, x: Varying, widths: Sequence[tuple[int, int]], value: float) -> Varying:
    axes = [axis for axis, pair in enumerate(widths) if any(pair)]
    result = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    listed = [0, 0] * (0 in axes) + [each for pair in widths for each in pair]
    return steps.along("pad", x, axes, result, pad=listed, value=value) if axes else x


def _pad(steps: Steps, node: Node) -> Varying:
    x, listed, mode = node.x, node.get("pads", at=1), node.get("mode", "constant")
    widths = [(0, 0)] * x.ndim
    for at, axis in enumerate(axes := node.get("axes", range(x.ndim), 3)):
        before, after = listed[at], listed[at + len(axes)]
        kept = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
        widths[axis] = max(before, 0), max(after, 0)
        x = steps.taken(x, axis % x.ndim, kept if mode == "constant" else np.pad(kept, widths[axis], mode))
    return (
        _padded(steps, x, widths, float(np.ravel(node.get("value", 0.0, 2))[0])) if mode == "constant" else x
    )


def _resize(steps: Steps, node: Node) -> Varying:
    """Every mode is a matrix on each axis. onnxruntime shows it, as what it makes of single pixels."""
    x = node.x
    if x.ndim != 4 or x.shape[:2] != node.shape[:2]:
        raise Unsupported("resizes more than the height and the width of a feature map")
    constants = [
        onnx.numpy_helper.from_array(values, name)
        for at, name in enumerate(node.proto.input)
        if at and (values := node.constant(at)) is not None
    ]
    source = onnx.helper.make_tensor_value_info(node.proto.input[0], onnx.TensorProto.FLOAT, x.shape)
    results = [onnx.ValueInfoProto(name=node.proto.output[0])]
    graph = onnx.helper.make_graph([node.proto], "resize", [source], results, constants)
    opsets = [onnx.helper.make_opsetid("", node.opset)]
    session = open_session(
        onnx.helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()
    )
    for axis in (3, 2):
        rows = []
        for line in np.eye(node.x.shape[axis], dtype=np.float32):
            lit = np.broadcast_to(line if axis == 3 else line[:, None], node.x.shape).copy()
            rows.append(session.run(None, {source.name: lit})[0][0, 0].take(0, 3 - axis))
        with steps.freezing():
            x = steps.product(x, np.array(rows)) if axis == 3 else steps.product(np.array(rows).T, x)
    return x


def _batch_norm(steps: Steps, node: Node) -> Varying:
    x, epsilon = node.x, node.get("epsilon", 1e-5)
    weight, bias, mean, variance = (node.constant(at).astype(np.float32) for at in range(1, 5))
    if steps.freezes:
        factor, shape = weight / np.sqrt(variance + epsilon), [-1] + [1] * (x.ndim - 2)
        scaled = steps.combined("mul", x, factor.reshape(shape))
        return steps.combined("add", scaled, (bias - mean * factor).reshape(shape))
    x = x if x.ndim == 2 else x.reshape((*x.shape[:2], math.prod(x.shape[2:-1]), x.shape[-1]))
    name = "batch_norm_1d" if x.ndim == 2 else "batch_norm_2d"
    result = steps.along(name, x, [], x.shape, num_features=x.shape[1], epsilon=epsilon)
    steps.keep(result.step, weight=weight, bias=bias, _mean=mean, _variance=variance)
    return result


def _standardised(steps: Steps, node: Node, x: Varying, axis: int, *tensors: np.ndarray | None) -> Varying:
    weight, bias = (_optional(steps, each) for each in tensors or (None, None))
    settings = {"shape": x.shape[axis:], "epsilon": node.get("epsilon", 1e-5)}
    return steps.along("layer_norm", x, range(axis, x.ndim), x.shape, weight, bias, **settings)


def _layer_norm(steps: Steps, node: Node) -> Varying:
    shape = node.x.shape[node.axis(-1) :]
    tensors = (each if each is None else np.broadcast_to(each, shape) for each in map(node.constant, (1, 2)))
    return _standardised(steps, node, node.x, node.axis(-1), *tensors)


def _group_norm(steps: Steps, node: Node) -> Varying:
    """Instance norm is that with a group for each channel."""
    (count, channels, *rest), groups = node.x.shape, node.get("num_groups", node.x.shape[1])
    grouped = node.x.reshape((count, groups, channels // groups * math.prod(rest)))
    x = _standardised(steps, node, grouped, 2).reshape(node.x.shape)
    for name, values in (("mul", node.constant(1)), ("add", node.constant(2))):
        x = steps.combined(name, x, values.repeat(channels // len(values)).reshape(-1, *[1] * len(rest)))
    return x


def _squared(steps: Steps, x: Varying) -> Varying:
    return steps.combined("pow", steps.each("float", x), np.array(2.0))  # It would overflow half precision.


def _rms_norm(steps: Steps, node: Node) -> Varying:
    power = steps.reduced("mean", _squared(steps, node.x), range(node.axis(-1), node.x.ndim))
    root = steps.each("sqrt", steps.combined("add", power, np.array(node.get("epsilon", 1e-5))))
    return steps.combined("mul", steps.combined("truediv", node.x, root), node.constant(1))


def _length(steps: Steps, x: Varying, axes: Sequence[int], order: int) -> Varying:
    if order == 1:
        return steps.reduced("sum", steps.each("abs", x), axes)
    return steps.each("sqrt", steps.reduced("sum", _squared(steps, x), axes))


def _reduce(steps: Steps, node: Node) -> Varying:
    x, kind = node.x, node.proto.op_type.removeprefix("Reduce")
    listed = node.get("axes", at=1) or ([] if node.get("noop_with_empty_axes") else range(x.ndim))
    if not (axes := sorted({axis % x.ndim for axis in listed})):
        return x
    if kind == "SumSquare":
        return steps.reduced("sum", _squared(steps, x), axes)
    return _length(steps, x, axes, int(kind[1])) if kind[0] == "L" else steps.reduced(kind.lower(), x, axes)


def _softmax(steps: Steps, node: Node) -> Varying:
    x, axis = node.x, node.axis(1 if node.opset < 13 else -1)
    if node.opset < 13:
        x = x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))
    return steps.along("softmax", x, [axis], x.shape, axis=axis - x.ndim)


def _matmul(steps: Steps, node: Node) -> Varying:
    first, second = node.inputs
    return steps.product(
        first.reshape((1, *first.shape)) if first.ndim == 1 else first,
        second.reshape((*second.shape, 1)) if second.ndim == 1 else second,
    )


def _gemm(steps: Steps, node: Node) -> Varying:
    first, second = (
        x if not node.get(flag) else x.T if _is_constant(x) else steps.transposed(x, [1, 0])
        for x, flag in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    result = _times(steps, steps.product(first, second), node.get("alpha", 1.0))
    for bias in (each for each in node.inputs[2:] if each is not None):
        result = steps.combined("add", result, _times(steps, bias, node.get("beta", 1.0)))
    return result


def _times(steps: Steps, x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor if _is_constant(x) else steps.combined("mul", x, np.array(factor))


def _slice(steps: Steps, node: Node) -> Varying:
    x, starts, ends = node.x, node.get("starts", at=1), node.get("ends", at=2)
    axes, strides = node.get("axes", range(len(starts)), 3), node.get("steps", [1] * len(starts), 4)
    for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
        if not (indices := range(x.shape[axis])[slice(*bounds)]):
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
            *("HardSwish", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh"),
        )
    },
    "Not": _each("logical_not"),
    "Elu": _each("elu", alpha=("alpha", 1.0)),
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
    "Pow": _combined("pow"),
    "Max": _combined("maximum"),
    "Min": _combined("minimum"),
    "Equal": _combined("equal"),
    "Greater": _combined("greater_than"),
    "Less": _combined("less_than"),
    "GreaterOrEqual": _not(_combined("less_than")),
    "LessOrEqual": _not(_combined("greater_than")),
    "Where": lambda steps, node: steps.combined("where", *node.inputs, trains=False),
    "Conv": _conv,
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    "GlobalAveragePool": lambda steps, node: steps.reduced("mean", node.x, range(2, node.x.ndim)),
    "GlobalMaxPool": lambda steps, node: steps.reduced("max", node.x, range(2, node.x.ndim)),
    **{f"Reduce{kind}": _reduce for kind in ("Mean", "Sum", "Max", "L1", "L2", "SumSquare")},
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _group_norm),
    "RMSNormalization": _rms_norm,
    "LpNormalization": lambda steps, node: steps.combined(
        "truediv", node.x, _length(steps, node.x, [node.axis(-1)], node.get("p", 2))
    ),
    "Softmax": _softmax,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Transpose": lambda steps, node: steps.transposed(node.x, node.get("perm", range(node.x.ndim)[::-1])),
    "Concat": lambda steps, node: steps.joined(node.inputs, node.axis(0), node.shape),
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    **dict.fromkeys(("Expand", "Tile"), _repeated),
    "Pad": _pad,
    **dict.fromkeys(("Resize", "Upsample"), _resize),
}
