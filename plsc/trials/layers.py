"""The families of layers against the built-in ops in float32: outputs, gradients and running statistics.

Each layer reads the case's own inputs, and these are exact in half precision. Both sides therefore agree on
which values lie above an activation's kink, and what is left is the rounding of the results.
"""

import math
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from passes import ir
from passes.gradients import differentiate
from passes.ir import Value
from plsc import device, fusion, scope
from plsc.backbones.vit import attend
from plsc.fusion.shortcuts import add_shortcut_gradients
from plsc.fusion.variance import unbias_running_variances
from plsc.trials.running import Verdict, exacting

# These are shares of a tensor's norm. In half precision, that is four roundings.
# Attention rounds its weights too.
_TOLERANCES = {"float32": 1e-4, "float16": 2**-9, "bfloat16": 2**-6}
_ATTENTION_ROUNDINGS = 2
# What must be gone from the program, or the comparison would be of the built-in ops with themselves.
_REPLACED = ("conv2d", "depthwise_conv2d", "batch_norm_", "prelu", "layer_norm", "gelu", "relu6", "softmax")


class _Case:
    """A program under construction, in which `dtype` stands for the backbone's precision."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.feed: dict[str, np.ndarray] = {}
        self.inputs: list[Value] = []
        self._random = np.random.default_rng(0)

    def noise(self, *shape: int) -> Value:
        """Float32 numbers that both half types hold exactly."""
        name = f"noise_{len(self.feed)}"
        numbers = self._random.standard_normal(shape, np.float32) + np.float32(0.5)
        self.feed[name] = numbers.astype(ml_dtypes.bfloat16).astype(np.float16).astype(np.float32)
        return paddle.static.data(name, shape)

    def input(self, *shape: int, dtype: str | None = None) -> Value:
        self.inputs.append(self.noise(*shape))
        self.inputs[-1].stop_gradient = False
        return self.narrow(self.inputs[-1]) if dtype is None else self.inputs[-1]

    def parameter(self, size: int) -> Value:
        return paddle.create_parameter([size], "float32", default_initializer=self.start(size))

    def start(self, *shape: int) -> nn.initializer.Initializer:
        return nn.initializer.Assign(self._random.uniform(0.5, 1.5, shape).astype(np.float32))

    def narrow(self, value: Value) -> Value:
        return ir.cast(value, getattr(paddle, self.dtype))


def _convolutions(case: _Case) -> list[Value]:
    plain = nn.Conv2D(20, 33, 3, stride=2, padding=1, weight_attr=case.start(33, 20, 3, 3), bias_attr=False)
    depthwise = nn.Conv2D(20, 20, 3, groups=20, weight_attr=case.start(20, 1, 3, 3), bias_attr=False)
    return [layer(case.input(4, 20, 9, 12)) for layer in (plain, depthwise)]


def _batch_norms(case: _Case) -> list[Value]:
    layout = device.current().layouts[-1]
    channels = 72
    # On a GPU, there are more rows than threads, and a second tile of channels that is not full.
    shape = [{"N": 8, "H": 28, "W": 27, "C": channels}[axis] for axis in layout]

    def norm(x: Value) -> Value:
        starts = {"weight_attr": case.start(channels), "bias_attr": case.start(channels)}
        return nn.BatchNorm2D(channels, momentum=0.5, data_format=layout, **starts)(x)

    shared = case.input(*shape)
    return [
        ir.ops.prelu(norm(shared), case.narrow(case.parameter(channels)), layout, "channel"),
        norm(case.input(*shape)) + shared,
        functional.relu(norm(case.input(*shape)) + case.input(*shape)),
    ]


def _tokens(case: _Case) -> list[Value]:
    images = 6
    width = 200
    shape = (images, 37, width)

    def norm(x: Value) -> Value:
        return case.narrow(nn.LayerNorm(width, weight_attr=case.start(width), bias_attr=case.start(width))(x))

    def product() -> Value:
        return case.input(*shape) + case.narrow(case.parameter(width))

    stream = case.input(*shape, dtype="float32")
    outputs = [norm(stream)]
    stream = stream + ir.cast(product() * case.narrow(case.noise(images, 1, 1)), paddle.float32)
    outputs.append(norm(stream))
    stream = stream + ir.cast(product(), paddle.float32) * case.parameter(width)
    return [*outputs, norm(stream), functional.gelu(product()), functional.relu6(product())]


def _attentions(case: _Case) -> list[Value]:
    return [attend(case.input(2, 144, 3 * 4 * depth), heads=4) for depth in (32, 64, 96)]


_LAYERS: dict[str, Callable[[_Case], list[Value]]] = {
    "convolution": _convolutions,
    "batch_norm": _batch_norms,
    "tokens": _tokens,
    "attention": _attentions,
}


def verdicts(family: str) -> Iterator[Verdict]:
    half_types = device.current().half_types
    dtypes = ("float32", *half_types) if family == "tokens" or not half_types else half_types
    with exacting():
        expected = _results(family, "float32", is_native=False)
    for dtype in dtypes:
        with exacting():
            found = _results(family, dtype, is_native=True)
        pairs = zip(found, expected, strict=False)
        errors = [float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs]
        tolerance = _TOLERANCES[dtype] * (_ATTENTION_ROUNDINGS if family == "attention" else 1)
        yield Verdict.of_all_ranks(f"{family} against built-in ops, {dtype}", errors or [math.inf], tolerance)


def _results(family: str, dtype: str, is_native: bool) -> list[np.ndarray]:
    """The outputs, gradients and statistics. The list is empty if the layers should be native and are not."""
    here = device.current()
    case = _Case(dtype)
    program = paddle.static.Program()
    startup = paddle.static.Program()
    with paddle.static.program_guard(program, startup), paddle.utils.unique_name.guard():
        outputs = [
            each * 1 if each.dtype == paddle.float32 else each.astype("float32")
            for each in _LAYERS[family](case)
        ]
        loss = paddle.add_n([(output * case.noise(*output.shape)).sum() for output in outputs])
        parameters = program.global_block().all_parameters()
        if is_native:
            list(fusion.fuse(program, here, {family}, fetchable=[]))
            if any(ir.kind(op) in _REPLACED for op in program.global_block().ops):
                return []
        gradients = differentiate(
            [loss], [*case.inputs, *(each for each in parameters if not each.stop_gradient)]
        )
        add_shortcut_gradients(program, gradients)
        if here.keeps_biased_variance:
            unbias_running_variances(program)
    with paddle.static.scope_guard(paddle.static.Scope()):
        executor = paddle.static.Executor(here.place)
        executor.run(startup)
        results = executor.run(program, case.feed, [*outputs, *gradients])
        return [*results, *(scope.read(each.name) for each in parameters if each.stop_gradient)]
