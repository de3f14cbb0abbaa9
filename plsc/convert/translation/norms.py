"""The ops that reduce or normalise over some axes."""

import math
from collections.abc import Sequence

import numpy as np

from plsc.convert.translation.node import Node, Unsupported
from plsc.convert.translation.steps import Steps, Varying

_MOST_EPSILON = 9e-4  # Paddle refuses more than 0.001.


def batch_norm(steps: Steps, node: Node) -> Varying:
    if node.get("training_mode"):
        raise Unsupported("is in training mode")
    x = node.x
    epsilon = node.get("epsilon", 1e-5)
    weight, bias, mean, variance = (node.constant(at).astype(np.float32) for at in range(1, 5))
    if steps.freezes:
        factor = weight / np.sqrt(variance + epsilon)
        shape = [-1] + [1] * (x.ndim - 2)
        scaled = steps.combined("mul", x, factor.reshape(shape))
        return steps.combined("add", scaled, (bias - mean * factor).reshape(shape))
    if x.ndim != 2:
        x = x.reshape((*x.shape[:2], math.prod(x.shape[2:-1]), x.shape[-1]))
    name = "batch_norm_1d" if x.ndim == 2 else "batch_norm_2d"
    result = steps.along(name, x, [], x.shape, num_features=x.shape[1], epsilon=epsilon)
    steps.keep(result.step, weight=weight, bias=bias, _mean=mean, _variance=variance)
    return result


def _standardised(steps: Steps, node: Node, x: Varying, axis: int, *tensors: np.ndarray | None) -> Varying:
    weight, bias = (steps.vector(each) for each in tensors or (None, None))
    epsilon = node.get("epsilon", 1e-5)
    if epsilon > _MOST_EPSILON:  # A smaller input with a smaller epsilon has the same result.
        x = steps.combined("mul", x, np.array(math.sqrt(_MOST_EPSILON / epsilon)))
        epsilon = _MOST_EPSILON
    axes = range(axis, x.ndim)
    return steps.along("layer_norm", x, axes, x.shape, weight, bias, shape=x.shape[axis:], epsilon=epsilon)


def layer_norm(steps: Steps, node: Node) -> Varying:
    shape = node.x.shape[node.axis(-1) :]
    tensors = (each if each is None else np.broadcast_to(each, shape) for each in map(node.constant, (1, 2)))
    return _standardised(steps, node, node.x, node.axis(-1), *tensors)


def group_norm(steps: Steps, node: Node) -> Varying:
    """Instance norm is that with a group for each channel."""
    count, channels, *rest = node.x.shape
    groups = node.get("num_groups", node.x.shape[1])
    grouped = node.x.reshape((count, groups, channels // groups * math.prod(rest)))
    x = _standardised(steps, node, grouped, 2).reshape(node.x.shape)
    for name, values in (("mul", node.constant(1)), ("add", node.constant(2))):
        x = steps.combined(name, x, values.repeat(channels // len(values)).reshape(-1, *[1] * len(rest)))
    return x


def _squared(steps: Steps, x: Varying) -> Varying:
    return steps.combined("pow", steps.each("float", x), np.array(2.0))  # It would overflow half precision.


def rms_norm(steps: Steps, node: Node) -> Varying:
    power = steps.reduced("mean", _squared(steps, node.x), range(node.axis(-1), node.x.ndim))
    root = steps.each("sqrt", steps.combined("add", power, np.array(node.get("epsilon", 1e-5))))
    return steps.combined("mul", steps.combined("truediv", node.x, root), node.constant(1))


def _length(steps: Steps, x: Varying, axes: Sequence[int], order: int) -> Varying:
    if order == 1:
        return steps.reduced("sum", steps.each("abs", x), axes)
    return steps.each("sqrt", steps.reduced("sum", _squared(steps, x), axes))


def reduction(steps: Steps, node: Node) -> Varying:
    x = node.x
    kind = node.proto.op_type.removeprefix("Reduce")
    listed = node.get("axes", at=1) or []
    if not listed and not node.get("noop_with_empty_axes"):
        listed = range(x.ndim)
    axes = sorted({axis % x.ndim for axis in listed})
    if not axes:
        return x
    if kind == "SumSquare":
        return steps.reduced("sum", _squared(steps, x), axes)
    if kind in ("L1", "L2"):
        return _length(steps, x, axes, order=int(kind[1]))
    return steps.reduced(kind.lower(), x, axes)


def softmax(steps: Steps, node: Node) -> Varying:
    x = node.x
    axis = node.axis(1 if node.opset < 13 else -1)
    if node.opset < 13:
        x = x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))
    return steps.along("softmax", x, [axis], x.shape, axis=axis - x.ndim)


def lp_norm(steps: Steps, node: Node) -> Varying:
    length = _length(steps, node.x, [node.axis(-1)], node.get("p", 2))
    return steps.combined("truediv", node.x, steps.combined("maximum", length, np.array(1e-12)))
