"""Paddle's batch norm on a CPU keeps the biased variance. This makes it the unbiased one, as everywhere else.

before: batch_norm_
after:  batch_norm_, and running variance += (1 - momentum) * the batch's variance / (count - 1)
"""

import math

import paddle

from passes import ir
from passes.ir import Operation, Program, Value

_INVERSE_DEVIATION = 4  # among batch norm's results


def unbias_running_variances(program: Program) -> None:
    """After differentiation, which need not see these ops."""
    for op in list(ir.walk(program.global_block())):
        if ir.kind(op) != "batch_norm_" or not ir.takes_batch_statistics(op):
            continue
        running = ir.operand(op, "variance")
        with ir.inserting_after(op):
            missing = _missing(op, running)
            if missing is not None:
                ir.ops.add_(running, missing)


def _missing(norm: Operation, running: Value) -> Value | None:
    """With one value for each channel, Paddle neither normalises nor gives a deviation."""
    image = norm.operand_source(0)
    attrs = norm.attrs()
    if math.prod(image.shape) == running.shape[0] and -1 not in image.shape:
        return None
    variance = paddle.pow(norm.result(_INVERSE_DEVIATION).detach(), -2.0)
    share = 1 - attrs["momentum"]
    if -1 not in image.shape:
        others = math.prod(image.shape) // running.shape[0] - 1
        return paddle.scale(variance, share / others, -attrs["epsilon"], bias_after_scale=False)
    others = paddle.numel(image).astype(running.dtype) / running.shape[0] - 1
    missing = (variance - attrs["epsilon"]) * (share / others)
    return paddle.where(others > 0, missing, paddle.zeros_like(missing))
