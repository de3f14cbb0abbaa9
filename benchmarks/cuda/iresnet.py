"""An IResNet's forward and backward pass on our batch norm, with PyTorch's convolutions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.baseline.networks import IResNet, Unit
from tests.kernels.standalone.library import Library

LAST = torch.channels_last


class Norm:
    """One call of our batch norm, and its gradient. All images here are NHWC."""

    def __init__(self, library: Library, layer: nn.BatchNorm2d, prelu: nn.PReLU | None = None) -> None:
        self._library = library
        self._running = {"running_mean": layer.running_mean, "running_variance": layer.running_var}
        self._learned = {"scale": layer.weight, "bias": layer.bias} | (
            {"slope": prelu.weight} if prelu else {}
        )
        self._form = {"from_batch": True, "relu": False, "pool": False, "ceil_mode": False}
        self._kept: dict[str, Tensor] = {}

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        layers = {"input": x, "shortcut": shortcut, **self._learned, **self._running}
        results = self._library.call("batch_norm", **layers, **self._form, momentum=0.9, epsilon=1e-5)
        self._kept = {"input": x, "statistics": results["statistics"]}
        return results["output"]

    def backward(self, by_y: Tensor, by_other: Tensor | None = None) -> Tensor:
        given = {**self._kept, **self._learned, "by_output": by_y, "by_other": by_other}
        gradients = self._library.call("batch_norm_backward", **given, **self._form)
        for name, parameter in self._learned.items():
            parameter.grad = gradients[f"by_{name}"]
        self._kept = {}
        return gradients["by_input"]


class Convolution:
    """With two casts and three transposes of the filter in each step, as Paddle's conv2d has them."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self._layer = layer
        self._kept: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        weights = self._layer.weight.detach().to(x.dtype)
        self._kept = [x, weights]
        turned = weights.contiguous(memory_format=LAST)
        return _nhwc(functional.conv2d(_nchw(x), turned, None, self._layer.stride, self._layer.padding))

    def backward(self, by_y: Tensor, for_input: bool = True) -> Tensor:
        x, weights = self._kept
        self._kept = []
        tensors = _nchw(by_y), _nchw(x), weights.contiguous(memory_format=LAST), None
        geometry = self._layer.stride, self._layer.padding, (1, 1), False, (0, 0), 1
        by_x, by_filter, _ = torch.ops.aten.convolution_backward(
            *tensors, *geometry, (for_input, True, False)
        )
        self._layer.weight.grad = by_filter.contiguous().float().view(weights.shape)
        return _nhwc(by_x) if for_input else None


class FusedUnit:
    def __init__(self, unit: Unit, library: Library) -> None:
        self._first = Norm(library, unit.branch[0])
        self._inner: list[Convolution | Norm] = [
            Convolution(unit.branch[1]),
            Norm(library, unit.branch[2], unit.branch[3]),
            Convolution(unit.branch[4]),
        ]
        self._last = Norm(library, unit.branch[5])
        self._down: list[Convolution | Norm] = []
        if len(unit.shortcut):
            self._down = [Convolution(unit.shortcut[0]), Norm(library, unit.shortcut[1])]

    def forward(self, x: Tensor) -> Tensor:
        return self._last.forward(_forward(self._inner, self._first.forward(x)), _forward(self._down, x))

    def backward(self, by_y: Tensor) -> Tensor:
        by_normalized = _backward(self._inner, self._last.backward(by_y))
        return self._first.backward(by_normalized, by_other=_backward(self._down, by_y))


Layers = Sequence[Convolution | Norm | FusedUnit]


class FusedIResNet:
    def __init__(self, net: IResNet, library: Library) -> None:
        self._stem = Convolution(net.stem[0])
        units = [FusedUnit(unit, library) for unit in net.units]
        self._layers: Layers = [Norm(library, net.stem[1], net.stem[2]), *units, Norm(library, net.norm)]
        self._tail = net.tail

    def step(self, images: Tensor, gradient_of: Callable[[Tensor], Tensor]) -> Tensor:
        """Leaves each parameter's gradient in its `grad`. `gradient_of` takes embeddings and gives theirs."""
        features = _nchw(_forward(self._layers, self._stem.forward(_nhwc(images.half())))).requires_grad_()
        with torch.autocast(images.device.type, torch.float16, cache_enabled=False):
            embeddings = self._tail(features)
        embeddings.backward(gradient_of(embeddings.detach()))
        self._stem.backward(_backward(self._layers, _nhwc(features.grad)), for_input=False)
        return embeddings.detach()


def _forward(layers: Layers, x: Tensor) -> Tensor:
    for layer in layers:
        x = layer.forward(x)
    return x


def _backward(layers: Layers, gradient: Tensor) -> Tensor:
    for layer in reversed(layers):
        gradient = layer.backward(gradient)
    return gradient


def _nhwc(images: Tensor) -> Tensor:
    """Nothing is copied if they are channels-last already."""
    return images.permute(0, 2, 3, 1).contiguous()


def _nchw(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2)
