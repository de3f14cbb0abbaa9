"""How timm and transformers describe a ResNet, and what they call its layers."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from plsc.checkpoint.files import Tensors
from plsc.convert.hub.names import Found, renaming
from plsc.convert.parts import EPSILON
from plsc.convert.recognising import count, shape_of
from plsc.errors import UserError

TIMM_NAMES = re.compile(r"resnet\d+[cdst]?|wide_resnet\d+_2|resnext\d+d?_\d+x\d+d")

_TRANSFORMERS_LAYERS = {
    r"^stem\.0": "embedder.embedder",
    r"^stages\.(\d+)": r"encoder.stages.\1.layers",
    **{rf"branch\.{2 * number}": f"layer.{number}" for number in range(3)},
    r"shortcut\.0": "shortcut",
    "conv$": "convolution",
    "norm$": "normalization",
}


def of_transformers(config: Mapping[str, Any], tensors: Tensors) -> Found:
    activation = config.get("hidden_act", "relu")
    if activation != "relu":
        raise UserError(f"its hidden_act is {activation}, and our ResNet has only relu")
    widths = config["hidden_sizes"]
    is_basic = config.get("layer_type") == "basic"
    arguments = {
        "depths": config["depths"],
        "widths": widths,
        "bottlenecks": [] if is_basic else [width // 4 for width in widths],
        "strides": [2 if config.get("downsample_in_first_stage") else 1] + [2] * (len(widths) - 1),
        "stem": [config["embedding_size"]],
        "strides_first": bool(config.get("downsample_in_bottleneck")),
    }
    return Found("ResNet", widths[-1], arguments, tensors, renaming(_TRANSFORMERS_LAYERS), with_unit_filters)


def of_timm(config: Mapping[str, Any], tensors: Tensors) -> Found:
    """timm's config has little but a name, so the sizes come from the tensors."""
    own = config.get("model_args") or {}
    pool = own.get("global_pool", config.get("global_pool", "avg"))
    if pool != "avg":
        raise UserError(f"its global_pool is {pool!r}, and our ResNet has only 'avg'")

    def outputs(layer: str) -> int:
        return shape_of(tensors, f"{layer}.weight", 4)[0]

    stages = [f"layer{number}" for number in range(1, 5)]
    has_bottlenecks = "layer1.0.conv3.weight" in tensors
    is_deep = "conv1.0.weight" in tensors
    inner, each_group = shape_of(tensors, "layer1.0.conv2.weight", 4)[:2]
    pools = "layer2.0.downsample.2.weight" in tensors
    if is_deep:
        stem = [("conv1.0", "conv1.1"), ("conv1.3", "conv1.4"), ("conv1.6", "bn1")]
    else:
        stem = [("conv1", "bn1")]
    last_conv = "conv3" if has_bottlenecks else "conv2"
    widths = [outputs(f"{stage}.0.{last_conv}") for stage in stages]
    arguments = {
        "depths": [count(rf"{stage}\.(\d+)\.", tensors) for stage in stages],
        "widths": widths,
        "bottlenecks": [outputs(f"{stage}.0.conv2") for stage in stages] if has_bottlenecks else [],
        "stem": [outputs(conv) for conv, _ in stem],
        "groups": inner // each_group,
        "pools_shortcut": pools,
    }
    rules = {rf"^stages\.{number}": stage for number, stage in enumerate(stages)}
    for at, kind, theirs in ((0, "conv", "conv"), (1, "norm", "bn")):
        rules |= {rf"^stem\.{2 * number}\.{kind}": names[at] for number, names in enumerate(stem)}
        rules |= {rf"branch\.{2 * number}\.{kind}": f"{theirs}{number + 1}" for number in range(3)}
        place = at + 1 if pools else at
        rules[rf"shortcut\.\d\.{kind}"] = f"downsample.{place}"
    return Found("ResNet", widths[-1], arguments, tensors, renaming(rules), with_unit_filters)


def with_unit_filters(weights: Tensors) -> Tensors:
    """The same function, with each convolution's filters of length 1 in the root mean square.

    A batch norm hides the filters' length from all but the optimizer: at eight times the length, as in timm's
    newer weights, they turn 64 times more slowly. With one length, one learning rate suits all weights.
    """
    scaled = dict(weights)
    for layer in [key.removesuffix("conv.weight") for key in weights if key.endswith(".conv.weight")]:
        filters, mean, variance, scale = (
            weights[layer + each].astype(np.float64)
            for each in ("conv.weight", "norm._mean", "norm._variance", "norm.weight")
        )
        length = np.sqrt(np.square(filters).sum() / len(filters)) or 1
        new = {
            "conv.weight": filters / length,
            "norm._mean": mean / length,
            "norm._variance": variance / length**2,
            "norm.weight": scale * np.sqrt((variance + EPSILON * length**2) / (variance + EPSILON)),
        }
        scaled |= {layer + key: values.astype(np.float32) for key, values in new.items()}
    return scaled
