"""The preset margins.

Each function is named after an entry of `MARGINS`, in lower case. An entry without a function uses
`combined`. A preset is like a user's margin, except that it takes the options as a third argument.
"""

import math

import numpy as np
import paddle

from passes import ir
from passes.ir import Value
from plsc.head.options import HeadOptions


def combined(cosine: Value, norm: Value, options: HeadOptions) -> Value:
    """ArcFace, CosFace, SphereFace and any mixture: cos(m1 * angle + m2) - m3."""
    return _turned(cosine, options) - _exactly(options.margin3)


def arcfacetorch(cosine: Value, norm: Value, options: HeadOptions) -> Value:
    """arcface_torch adds its margin outside differentiation, and lets the logit rise again past pi."""
    cosine = cosine.astype("float64")
    moved = paddle.cos(paddle.acos(cosine) * _exactly(options.margin1) + _exactly(options.margin2))
    return cosine + (moved - _exactly(options.margin3) - cosine).detach()


def adaface(cosine: Value, norm: Value, options: HeadOptions) -> Value:
    """Kim, Jain and Liu, CVPR 2022: the margin follows the norm's place among the recent norms."""
    main = paddle.static.default_main_program()
    startup = paddle.static.default_startup_program()
    with ir.appending_to(startup):
        start = paddle.concat([paddle.full([1], 20.0), paddle.full([1], 100.0)])
    running = ir.create_variable(main, startup, paddle.utils.unique_name.generate("adaface_norms"), start)
    norm = paddle.clip(norm.detach(), 0.001, 100)
    degrees = paddle.clip(paddle.numel(norm).astype("float32") - 1, min=1)
    deviation = paddle.sqrt(paddle.square(norm - norm.mean()).sum() / degrees)
    updated = running + (paddle.stack([norm.mean(), deviation]) - running) * 0.01
    paddle.assign(updated, running)
    quality = paddle.clip((norm - updated[0]) / (updated[1] + 0.001) * 0.333, -1, 1)
    taken = (quality + 1) * options.margin2 + options.margin3
    return _turned(cosine, options, -quality * options.margin2) - taken.astype("float64")


def magface(cosine: Value, norm: Value, options: HeadOptions) -> tuple[Value, Value]:
    """Meng, Zhao, Huang and Zhou, CVPR 2021: a longer feature has a wider margin, and length is rewarded."""
    length = paddle.clip(norm, 10, 110)
    widened = _turned(cosine, options, options.margin2 + (length - 10) * (0.4 / 100))
    return widened - options.margin3, 35 * (1 / length + length / 110**2)


def elasticface(cosine: Value, norm: Value, options: HeadOptions) -> Value:
    """Boutros, Damer, Kirchbuchner and Kuijper, CVPR Workshops 2022: each image draws its own margin."""
    noise = 0.05 * paddle.randn(paddle.shape(cosine) if -1 in cosine.shape else cosine.shape)
    if options.margin2:
        return _turned(cosine, options, options.margin2 + noise) - options.margin3
    return _turned(cosine, options) - (options.margin3 + noise).astype("float64")


def _turned(cosine: Value, options: HeadOptions, added: Value | None = None) -> Value:
    """cos(m1 * angle + added) in float64, falling on past pi. By default m2 is added."""
    cosine = cosine.astype("float64")
    if added is None and (options.margin1, options.margin2) == (1, 0):
        return cosine
    added = _exactly(options.margin2) if added is None else added.astype("float64")
    pi = paddle.full([1], math.pi, "float64")
    angle = paddle.acos(cosine)
    moved = paddle.clip(angle * _exactly(options.margin1) + added, min=0)
    turns = paddle.floor(moved.detach() / pi)
    return paddle.cos(moved - turns * pi) - turns * 2


def _exactly(number: float | None) -> Value:
    return paddle.full([1], float(np.float32(number)), "float64")
