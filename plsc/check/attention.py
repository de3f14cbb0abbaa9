"""Paddle's fused attention against the plain form. A ViT's first run on a card runs this module."""

from collections.abc import Callable, Iterator

import numpy as np
import paddle

import plsc
from passes.gradients import differentiate
from passes.ir import Value
from plsc import device
from plsc.backbones.registry import VIT_SIZES
from plsc.backbones.vit import HEADS, fused_attention, plain_attention
from plsc.check.cases import LOW_PRECISION_TOLERANCE
from plsc.step import machine

_BATCH, _TOKENS = 2, 144


def outcome() -> Iterator[str]:
    """Try it afresh. A failure costs only speed, so it does not fail the check."""
    machine.attention_trial().forget()
    failure = machine.failure(machine.attention_trial())
    yield f"a ViT will use the plain form: {failure}" if failure else "a ViT will use the fused form"


def disagreements() -> Iterator[str]:
    """Of the output and the gradient, in each half type, with those of the plain form in float32."""
    for width in sorted({width // HEADS for width, _ in VIT_SIZES.values()}):
        expected = _results(plain_attention, width, "float32")
        for dtype in device.current().half_types:
            pairs = zip(_results(fused_attention, width, dtype), expected, strict=True)
            error = np.max(
                [np.linalg.norm(found - wanted) / np.linalg.norm(wanted) for found, wanted in pairs]
            )
            if not error <= LOW_PRECISION_TOLERANCE:
                yield f"heads of {width} in {dtype}: error {error:.1e}"


def _results(attend: Callable[[Value], Value], width: int, dtype: str) -> list[np.ndarray]:
    random, program = np.random.default_rng(0), paddle.static.Program()
    feed = {
        name: random.standard_normal((_BATCH, _TOKENS, heads, width), np.float32)
        for name, heads in (("inputs", 3 * HEADS), ("weights", HEADS))
    }
    with paddle.static.program_guard(program, paddle.static.Program()), device.current().true_float32():
        inputs, weights = (paddle.static.data(name, array.shape) for name, array in feed.items())
        inputs.stop_gradient = False
        mixed = attend(inputs.astype(dtype)).astype("float32")
        (gradient,) = differentiate([(mixed * weights).sum()], [inputs])
        return paddle.static.Executor(device.current().place).run(program, feed, [mixed, gradient])


if __name__ == "__main__":
    plsc.init("gpu")
    machine.attention_trial().remember("; ".join(disagreements()))
