"""The keywords of `plsc.minimize`, checked."""

from collections.abc import Sequence
from dataclasses import dataclass

from passes.ir import Value
from plsc.settings import checked
from plsc.step.loss_scaling import LossScaling


@dataclass
class Request:
    loss_scaling: LossScaling | None = None
    grad_norm_clip: float | None = None
    backbone_grad_clip: float | None = None
    accumulate_steps: int = 1
    decoupled_decay: float = 0.0
    tally: Value | None = None
    fetchable: Sequence[Value] | None = None
    # Not a keyword. Once this element of the `tally` is above 0 on any rank, later runs change nothing. The
    # trainer learns of a stop only after it has queued more runs.
    halt_at: int | None = None

    def __post_init__(self) -> None:
        for name in ("accumulate_steps", "backbone_grad_clip", "grad_norm_clip"):
            setattr(self, name, checked(name, getattr(self, name)))
