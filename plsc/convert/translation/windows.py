"""The ops that slide over a feature map, or change its size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from plsc.convert.onnx_files import open_session
from plsc.convert.translation.node import Node, Unsupported
from plsc.convert.translation.probing import Shape
from plsc.convert.translation.steps import Steps, Varying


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
        rank = len(kernel)
        if rank > 2:
            raise Unsupported(f"works in {rank} dimensions")

        def both(values: Sequence[int], other: int) -> np.ndarray:
            return np.array([other] * (2 - rank) + list(values))

        old, new, size = (both(each, 1) for each in (node.x.shape[2:], node.shape[2:], kernel))
        strides, dilations = (both(node.get(name, [1] * rank), 1) for name in ("strides", "dilations"))
        needed = np.maximum((new - 1) * strides + (size - 1) * dilations + 1 - old, 0)
        listed = node.get("pads", [0] * 2 * rank)
        mode = node.get("auto_pad", "NOTSET")
        before = both(listed[:rank], 0)
        after = both(listed[rank:], 0)
        if mode.startswith("SAME"):
            before = (needed + 1) // 2 if mode == "SAME_LOWER" else needed // 2
            after = needed - before
        return cls(
            x=node.x.reshape((*node.x.shape[:2], *old.tolist())),
            result=(*node.shape[:2], *new.tolist()),
            kernel=size.tolist(),
            strides=strides.tolist(),
            dilations=dilations.tolist(),
            pads=np.stack([before, after], 1).ravel().tolist(),
            overhang=(needed - before - after).clip(0).tolist(),
        )


def conv(steps: Steps, node: Node) -> Varying:
    weight = node.constant(1)
    bias = node.constant(2)
    window = _Window.of(node, weight.shape[2:])
    weight_step = steps.constant(weight.reshape(*weight.shape[:2], *window.kernel))
    bias_step = steps.vector(bias)
    return steps.along(
        "conv2d",
        window.x,
        [],
        window.result,
        weight_step,
        bias_step,
        stride=window.strides,
        padding=window.pads,
        dilation=window.dilations,
        groups=node.get("group", 1),
    )


def pool(steps: Steps, node: Node) -> Varying:
    window = _Window.of(node, node.get("kernel_shape"))
    is_max = node.proto.op_type == "MaxPool"
    if window.dilations != [1, 1]:
        raise Unsupported("has dilations")
    x = window.x
    top, bottom, left, right = window.pads
    settings = {"kernel_size": window.kernel, "stride": window.strides}
    counts_pads = bool(node.get("count_include_pad"))
    name = "max_pool2d" if is_max else "avg_pool2d"
    if (top, left) == (bottom, right) and not any(window.overhang) and (is_max or not counts_pads):
        return steps.along(name, x, [], window.result, **settings, padding=[top, left])
    widths = [(0, 0), (0, 0), (top, bottom + window.overhang[0]), (left, right + window.overhang[1])]
    padded = _padded(steps, x, widths, -6e4 if is_max else 0.0)
    pooled = steps.along(name, padded, [], window.result, **settings)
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
    if not axes:
        return x
    result = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    listed = [each for pair in widths for each in pair]
    if 0 in axes:  # The step then has the groups as an axis of their own.
        listed = [0, 0, *listed]
    return steps.along("pad", x, axes, result, pad=listed, value=value)


def pad(steps: Steps, node: Node) -> Varying:
    x = node.x
    listed = node.get("pads", at=1)
    mode = node.get("mode", "constant")
    widths = [(0, 0)] * x.ndim
    axes = node.get("axes", range(x.ndim), 3)
    for at, axis in enumerate(axes):
        before = listed[at]
        after = listed[at + len(axes)]
        kept = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
        widths[axis] = max(before, 0), max(after, 0)
        x = steps.taken(x, axis % x.ndim, kept if mode == "constant" else np.pad(kept, widths[axis], mode))
    if mode != "constant":
        return x
    value = np.ravel(node.get("value", 0.0, 2))[0]
    return _padded(steps, x, widths, float(value))


def resize(steps: Steps, node: Node) -> Varying:
    """Every mode is a matrix on each axis. onnxruntime shows it, as what it makes of single pixels."""
    x = node.x
    if x.ndim != 4 or x.shape[:2] != node.shape[:2]:
        raise Unsupported("resizes more than the height and the width of a feature map")
    if node.get("extrapolation_value"):
        raise Unsupported("fills what lies outside the feature map")
    constants = [
        onnx.numpy_helper.from_array(values, name)
        for at, name in enumerate(node.proto.input)
        if at and (values := node.constant(at)) is not None
    ]
    source = onnx.helper.make_tensor_value_info(node.proto.input[0], onnx.TensorProto.FLOAT, x.shape)
    results = [onnx.ValueInfoProto(name=node.proto.output[0])]
    graph = onnx.helper.make_graph([node.proto], "resize", [source], results, constants)
    opsets = [onnx.helper.make_opsetid("", node.opset)]
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=opsets)
    session = open_session(model.SerializeToString())
    for axis in (3, 2):
        rows = []
        for line in np.eye(node.x.shape[axis], dtype=np.float32):
            lit = np.broadcast_to(line if axis == 3 else line[:, None], node.x.shape).copy()
            rows.append(session.run(None, {source.name: lit})[0][0, 0].take(0, 3 - axis))
        with steps.freezing():
            x = steps.product(x, np.array(rows)) if axis == 3 else steps.product(np.array(rows).T, x)
    return x
