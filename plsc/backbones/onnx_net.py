"""A network that was translated from an ONNX file. It needs neither that file nor the `onnx` package.

Checkpoints store the translation, so the names and the arguments of the steps below are part of their format.
"""

import json
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from plsc.backbones.blocks import projection
from plsc.errors import UserError


def _tensors(*operands: Any) -> list[paddle.Tensor]:
    """For functions that take no plain numbers, and no mixture of precisions."""
    return [
        paddle.full([1], each) if isinstance(each, float) else each.astype("float32") for each in operands
    ]


def _on_tensors(function: Callable[..., paddle.Tensor]) -> Callable[..., paddle.Tensor]:
    return lambda *operands: function(*_tensors(*operands))


def _after_a_number(function: Callable[..., paddle.Tensor]) -> Callable[..., paddle.Tensor]:
    """For a number on the left, Paddle would take ops that paddle2onnx lacks."""

    def step(*operands: Any) -> paddle.Tensor:
        if isinstance(operands[0], float):
            return function(*_tensors(*operands))
        return function(*operands)

    return step


def _where(condition: paddle.Tensor, *choices: Any) -> paddle.Tensor:
    first, second = _tensors(*choices)
    zeros = paddle.zeros_like(first + second + _tensors(condition)[0])
    return paddle.where((_tensors(condition)[0] + zeros).astype("bool"), first + zeros, second + zeros)


def _gelu(x: paddle.Tensor, approximate: bool) -> paddle.Tensor:
    """paddle2onnx would write the exact one for both."""
    if not approximate:
        return functional.gelu(x)
    wide = x.astype("float32")  # The cube would overflow half precision.
    share = (1 + paddle.tanh(math.sqrt(2 / math.pi) * wide * (1 + 0.044715 * wide * wide))) / 2
    return x * share.astype(x.dtype)


def _root(x: paddle.Tensor) -> paddle.Tensor:
    """Its gradient at 0 is 0, as that of a length is in PyTorch."""
    is_zero = paddle.equal(x, paddle.zeros_like(x)).astype(x.dtype)
    return paddle.sqrt(x + is_zero) * (1 - is_zero)


_STEPS: dict[str, Callable[..., paddle.Tensor]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: _after_a_number(getattr(operator, name)) for name in ("truediv", "pow")},
    **{
        name: _on_tensors(getattr(paddle, name))
        for name in ("maximum", "minimum", "equal", "greater_than", "less_than")
    },
    **{
        name: getattr(paddle, name)
        for name in (
            *("abs", "cos", "erf", "exp", "isnan", "log", "reciprocal", "sin", "tanh"),
            *("clip", "logical_not", "zeros_like", "matmul", "mean", "sum", "max"),
            *("reshape", "transpose", "slice"),
        )
    },
    **{
        name: getattr(functional, name)
        for name in (
            *("elu", "hardsigmoid", "hardswish", "leaky_relu", "prelu", "relu", "relu6", "selu"),
            *("sigmoid", "softmax", "softplus", "conv2d", "avg_pool2d", "max_pool2d"),
        )
    },
    "concat": lambda *parts, axis: paddle.concat(_tensors(*parts), axis),
    "float": lambda x: x.astype("float32"),
    "gather": lambda x, indices, axis: paddle.gather(x, paddle.assign(np.array(indices, np.int64)), axis),
    "layer_norm": lambda x, weight, bias, shape, epsilon: functional.layer_norm(
        x, shape, weight, bias, epsilon=epsilon
    ),
    "pad": partial(functional.pad, mode="constant"),
    "gelu": _gelu,
    "sqrt": _root,
    "where": _where,
}


class Constant(nn.Layer):
    def __init__(self, shape: list[int], trains: bool) -> None:
        super().__init__()
        self.weight = self.create_parameter(shape, paddle.ParamAttr(trainable=trains), is_bias=True)
        self.weight.stop_gradient = not trains

    def forward(self) -> paddle.Tensor:
        return self.weight


# The steps that have tensors. Those of step 7 are `steps.7.weight` and so on.
_LAYERS = {"constant": Constant, "batch_norm_1d": nn.BatchNorm1D, "batch_norm_2d": nn.BatchNorm2D}


class OnnxNet(nn.Layer):
    """`translation` is JSON with `batch`, `features` and `steps`.

    A step is `[name, operands, keywords]`. An operand is a float, null, or the number of an earlier result.
    The images are number 0, and the last result is the features. The steps take `batch` images at a time.
    """

    def __init__(self, embedding_size: int, translation: str) -> None:
        super().__init__()
        content = json.loads(translation)
        self.batch = content["batch"]
        self.listed = dict(enumerate(content["steps"], 1))
        names = {name for name, _, _ in self.listed.values()}
        if unknown := sorted(names - _STEPS.keys() - _LAYERS.keys()):
            raise UserError(
                f"the network has the step {unknown[0]}, which this plsc lacks: upgrade plsc-static"
            )
        self.steps = nn.LayerDict(
            {
                str(number): _LAYERS[name](**keywords)
                for number, (name, _, keywords) in self.listed.items()
                if name in _LAYERS
            }
        )
        self.projection = projection(content["features"], embedding_size)

    def forward(self, image: paddle.Tensor) -> paddle.Tensor:
        if self.batch == 1 or (image.shape[0] > 0 and image.shape[0] % self.batch == 0):
            return self.projection(self._features(image))
        count = paddle.shape(image)[0] if image.shape[0] < 0 else image.shape[0]
        filled = paddle.arange(0, (count + self.batch - 1) // self.batch * self.batch, dtype="int64") % count
        return self.projection(self._features(paddle.gather(image, filled))[:count])

    def _features(self, image: paddle.Tensor) -> paddle.Tensor:
        results = [image]
        for number, (name, operands, keywords) in self.listed.items():
            given = [results[each] if isinstance(each, int) else each for each in operands]
            step = self.steps[str(number)] if name in _LAYERS else partial(_STEPS[name], **keywords)
            results.append(step(*given))
        return results[-1]
