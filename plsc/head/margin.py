"""From all ranks' statistics to each image's loss, in stock ops; `sample_loss` in kernels/head_math.h."""

import math
from dataclasses import dataclass

import numpy as np
import paddle

from passes import ir
from passes.ir import Value
from plsc.head.options import HeadOptions

_MIN_SINE = 1e-4

# AdaFace's published constants (Kim, Jain and Liu, CVPR 2022).
_CONCENTRATION, _STATISTICS_MOMENTUM, _START_MEAN_AND_DEVIATION = 0.333, 0.01, (20.0, 100.0)


@dataclass(frozen=True)
class MarginLoss:
    statistics: Value  # [ranks, 2, batch]
    own: int  # this rank's place in them
    margins: Value  # m2 and m3: [2, 1], or [2, batch] for AdaFace
    losses: Value  # [batch]
    slopes: Value  # [2, batch]: each loss's derivatives by this rank's two statistics


def fixed_margins(options: HeadOptions) -> Value:
    return ir.constant(np.array([[options.margin2], [options.margin3]], np.float32))


def margin_loss(options: HeadOptions, statistics: Value, own: int, margins: Value) -> MarginLoss:
    precise = statistics.astype("float64")
    negatives, cosine = precise[:, 0], precise[:, 1].sum(0)
    value, slope = _with_margin(options, cosine.detach(), margins.astype("float64"))
    # The second term is zero; it gives automatic differentiation the slope that stays finite.
    logit = (value + slope * (cosine - cosine.detach())) * options.scale
    top = paddle.maximum(negatives.max(0), logit).detach()
    shares = paddle.exp(negatives - top)
    total = shares.sum(0) + paddle.exp(logit - top)
    slopes = paddle.stack([shares[own], shares.sum(0) * slope * -options.scale]) / total
    losses = paddle.log(total) + top - logit
    return MarginLoss(statistics, own, margins, losses.astype("float32"), slopes.astype("float32"))


def _with_margin(options: HeadOptions, cosine: Value, margins: Value) -> tuple[Value, Value]:
    """cos(m1 * angle + m2) - m3, continued downwards past pi, and its derivative by the cosine."""
    if options.margin1 == 1 and options.margin2 == 0:
        return cosine - margins[1], paddle.ones_like(cosine)
    pi = paddle.full([1], math.pi, "float64")
    angle = paddle.acos(paddle.clip(cosine, -1, 1))
    moved = paddle.clip(angle * options.margin1 + margins[0], min=0)
    turns = paddle.floor(moved / pi)
    rest = moved - turns * pi
    slope = paddle.sin(rest) * options.margin1 / paddle.clip(paddle.sin(angle), min=_MIN_SINE)
    return paddle.cos(rest) - turns * 2 - margins[1], slope


class AdaptiveMargins:
    """AdaFace: margins that follow a feature's norm, against running statistics of the global batch."""

    def __init__(self, options: HeadOptions, norms: Value) -> None:
        main, startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
        with ir.appending_to(startup):
            start = paddle.concat([paddle.full([1], number) for number in _START_MEAN_AND_DEVIATION])
        self.running = ir.create_variable(
            main, startup, paddle.utils.unique_name.generate("adaface_norms"), start
        )
        norms = paddle.clip(norms, 0.001, 100)
        degrees = paddle.clip(paddle.numel(norms).astype("float32") - 1, min=1)
        deviation = paddle.sqrt(paddle.square(norms - norms.mean()).sum() / degrees)
        updated = (
            self.running + (paddle.stack([norms.mean(), deviation]) - self.running) * _STATISTICS_MOMENTUM
        )
        ir.ops.assign_out_(updated, self.running)
        quality = paddle.clip((norms - updated[0]) / (updated[1] + 0.001) * _CONCENTRATION, -1, 1)
        self.margins = paddle.stack(
            [quality * -options.margin2, (quality + 1) * options.margin2 + options.margin3]
        )
