"""Which of our backbones another trainer's tensors are, from a few counts and shapes."""

import math
import re
from collections.abc import Iterable

from plsc.backbones import Architecture
from plsc.backbones.registry import IRESNET_UNITS, VIT_SIZES
from plsc.checkpoint.files import Tensors
from plsc.errors import UserError

_FACE = 112


def count(pattern: str, names: Iterable[str]) -> int:
    """One more than the highest number that the pattern's group finds, so that a gap does not shorten it."""
    return 1 + max((int(match[1]) for name in names if (match := re.match(pattern, name))), default=-1)


def shape_of(tensors: Tensors, name: str, dimensions: int) -> tuple[int, ...]:
    if name not in tensors:
        raise UserError(f"the tensor {name} is missing")
    if tensors[name].ndim != dimensions:
        raise UserError(
            f"the tensor {name} has shape {list(tensors[name].shape)}, not {dimensions} dimensions"
        )
    return tensors[name].shape


def iresnet(units: int, features: int, embedding_size: int, squeezes: bool = False) -> Architecture:
    """No two depths have the same number of units."""
    depths = {sum(stages): depth for depth, stages in IRESNET_UNITS.items()}
    if units not in depths or (squeezes and depths[units] not in (50, 100)):
        kind = "an IResNet with squeeze-excitation" if squeezes else "an IResNet"
        raise UserError(f"the network is unknown: it is {kind} of {units} units, which no known depth has")
    side = 16 * max(math.isqrt(features // 512), 1)
    suffix = "_SE" if squeezes else ""
    return Architecture(f"FresResNet{depths[units]}{suffix}", embedding_size, side)


def mobile(first_width: int, last_kernel: int, embedding_size: int) -> Architecture:
    names = {64: "MobileFaceNet", 128: "mbf", 256: "mbf_large"}
    if first_width not in names:
        raise UserError(
            f"the network is unknown: it is a MobileFaceNet that starts with {first_width} channels"
        )
    return Architecture(names[first_width], embedding_size, 16 * last_kernel)


def vit(width: int, depth: int, tokens: int, embedding_size: int) -> Architecture:
    names = {sizes: name for name, sizes in VIT_SIZES.items()}
    if (width, depth) not in names:
        raise UserError(f"the network is unknown: it is a ViT of width {width} and depth {depth}")
    side = _FACE if tokens == (_FACE // 9) ** 2 else 9 * math.isqrt(tokens)
    return Architecture(f"ViT_{names[width, depth]}", embedding_size, side)
