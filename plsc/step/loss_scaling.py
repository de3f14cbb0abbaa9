"""The loss scale and its adjustment, inside the program."""

from dataclasses import dataclass

import paddle

from passes import ir
from passes.ir import Value
from plsc.settings import check_fields, default
from plsc.step.variables import create_state

MIN_LOSS_SCALE = 1.0


@dataclass(frozen=True)
class LossScaling:
    """Loss scaling for `plsc.minimize`. The arguments are the settings of the same names.

    Without `max_loss_scaling`, the scale does not grow beyond `init_loss_scaling`.

    The loss is multiplied by the scale before the backward pass, and the gradients are divided by it.
    """

    init_loss_scaling: float = default("init_loss_scaling")
    max_loss_scaling: float | None = None
    incr_every_n_steps: int = default("incr_every_n_steps")
    decr_every_n_nan_or_inf: int = default("decr_every_n_nan_or_inf")
    incr_ratio: float = default("incr_ratio")
    decr_ratio: float = default("decr_ratio")
    use_dynamic_loss_scaling: bool = default("use_dynamic_loss_scaling")

    def __post_init__(self) -> None:
        check_fields(self)


def create_scale(scaling: LossScaling | None) -> Value:
    if scaling is None or not scaling.use_dynamic_loss_scaling:
        return paddle.full([1], scaling.init_loss_scaling if scaling else 1.0, "float32")
    return create_state("loss_scale", [1], scaling.init_loss_scaling, "float32")


def adjust_scale(scaling: LossScaling | None, scale: Value, overflow: Value, only_if: Value | None) -> None:
    """`only_if` is true in the last of a step's runs, if it has several. They must all use one scale."""
    if scaling is None or not scaling.use_dynamic_loss_scaling:
        return
    good = create_state("loss_scale_good_steps", [1], 0, "int32")
    bad = create_state("loss_scale_bad_steps", [1], 0, "int32")
    state = [] if only_if is None else [(each, paddle.assign(each)) for each in (scale, good, bad)]
    adjusted = ir.update_loss_scale(
        overflow,
        scale,
        good,
        bad,
        scaling.incr_every_n_steps,
        scaling.decr_every_n_nan_or_inf,
        scaling.incr_ratio,
        scaling.decr_ratio,
    )
    ceiling = scaling.max_loss_scaling or scaling.init_loss_scaling
    paddle.assign(paddle.clip(adjusted, MIN_LOSS_SCALE, ceiling), scale)
    for variable, before in state:
        paddle.assign(paddle.where(only_if, variable, before), variable)
