"""The loss scale and its adjustment, inside the program."""

from dataclasses import dataclass

import paddle

from passes import ir
from passes.ir import Value
from plsc.errors import UserError
from plsc.step.variables import create_state

MIN_LOSS_SCALE = 1.0


@dataclass(frozen=True)
class LossScaling:
    """The loss is multiplied by a scale before the backward pass, and the gradients divided by it after."""

    init_loss_scaling: float = 128.0
    max_loss_scaling: float | None = None  # by default the scale grows no further than its start
    incr_every_n_steps: int = 2000
    decr_every_n_nan_or_inf: int = 1
    incr_ratio: float = 2.0
    decr_ratio: float = 0.5
    use_dynamic_loss_scaling: bool = True

    def __post_init__(self) -> None:
        for name in (
            "init_loss_scaling",
            "max_loss_scaling",
            "incr_every_n_steps",
            "decr_every_n_nan_or_inf",
            "incr_ratio",
        ):
            value = getattr(self, name)
            if value is not None and not value >= 1:
                raise UserError(f"{name} must be 1 or more, not {value}")
        if not 0 < self.decr_ratio <= 1:
            raise UserError(f"decr_ratio must be above 0 and at most 1, not {self.decr_ratio}")


def create_scale(scaling: LossScaling | None) -> Value:
    if scaling is None or not scaling.use_dynamic_loss_scaling:
        return paddle.full([1], scaling.init_loss_scaling if scaling else 1.0, "float32")
    return create_state("loss_scale", [1], scaling.init_loss_scaling, "float32")


def adjust_scale(scaling: LossScaling | None, scale: Value, overflow: Value) -> None:
    if scaling is None or not scaling.use_dynamic_loss_scaling:
        return
    good, bad = (create_state(f"loss_scale_{kind}_steps", [1], 0, "int32") for kind in ("good", "bad"))
    # On overflow the op would zero its list. The update is skipped instead, so it gets a dummy.
    adjusted = ir.ops.update_loss_scaling_(
        [paddle.zeros([1], "float32")],
        overflow,
        scale,
        good,
        bad,
        scaling.incr_every_n_steps,
        scaling.decr_every_n_nan_or_inf,
        scaling.incr_ratio,
        scaling.decr_ratio,
        False,
    )[1]
    ceiling = scaling.max_loss_scaling or scaling.init_loss_scaling
    ir.ops.assign_out_(paddle.clip(adjusted, MIN_LOSS_SCALE, ceiling), scale)
