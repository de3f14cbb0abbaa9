"""What arcface_torch does to its networks in training, for the recipes that follow its configs."""

import math

import numpy as np

from plsc import scope
from plsc.backbones.iresnet import IResNet
from plsc.backbones.network import Network
from plsc.backbones.vit import PatchMasking, VisionTransformer
from plsc.settings.groups import BackboneSettings

_FILTER_DEVIATION = 0.1


def prepare(network: Network, settings: BackboneSettings) -> list[str]:
    """Before the network is called. Returns the names of the variables that this adds."""
    layer = network.layers[0]
    if settings.follow_arcface_torch and isinstance(layer, IResNet):
        layer.norm.weight.trainable = False
        layer.norm.weight.stop_gradient = True
    if not (settings.patch_masking and isinstance(layer, VisionTransformer) and layer.training):
        return []
    layer.masking = PatchMasking(settings.patch_masking, layer.positions.shape[-1])
    return [layer.masking.token.name]


def draw_weights(network: Network, seed: int) -> None:
    """After the startup program. Layers that arcface_torch leaves alone get PyTorch's own uniform weights."""
    layer = network.layers[0]
    random = np.random.default_rng(seed)

    def draw_uniformly(name: str, shape: list[int], inputs: int) -> None:
        scope.write(name, (random.uniform(-1, 1, shape) / math.sqrt(inputs)).astype(np.float32))

    if isinstance(layer, IResNet):
        filters = [each for each in network.tensors().values() if each.ndim == 4]
        for weight in filters:
            scope.write(weight.name, _FILTER_DEVIATION * random.standard_normal(weight.shape, np.float32))
        draw_uniformly(layer.linear.weight.name, layer.linear.weight.shape, layer.linear.weight.shape[0])
    elif isinstance(layer, VisionTransformer):
        for each in (layer.patches.weight, layer.patches.bias):
            draw_uniformly(each.name, each.shape, math.prod(layer.patches.weight.shape[1:]))
