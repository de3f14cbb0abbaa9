"""`plsc.minimize`: a training step with only those kernels that have passed their trial on this device."""

from collections.abc import Sequence
from typing import Any

from passes.ir import Value
from plsc.settings import default
from plsc.step.building import Step, build_step
from plsc.step.loss_scaling import LossScaling
from plsc.step.request import Request
from plsc.trials import record


def minimize(
    optimizer: Any,
    loss: Value,
    *,
    loss_scaling: LossScaling | None = None,
    grad_norm_clip: float | None = default("grad_norm_clip"),
    backbone_grad_clip: float | None = default("backbone_grad_clip"),
    accumulate_steps: int = default("accumulate_steps"),
    decoupled_decay: float = 0.0,
    tally: Value | None = None,
    fetchable: Sequence[Value] | None = None,
) -> Step:
    """Add the backward pass and the update to the current program, run the passes, and return a `Step`.

    Call it on every rank, in place of `optimizer.minimize`. All ranks start from rank 0's backbone and
    average its gradients.

    - `optimizer` is Paddle's Momentum, SGD, Adam, AdamW or Adagrad.
    - `loss` is the classifier's loss, or any scalar that is computed from it and from other terms.
    - `loss_scaling` is a `LossScaling`, for mixed precision.
    - `backbone_grad_clip` clips the global norm of all gradients except the centres'.
    - `grad_norm_clip` clips the global norm of all gradients, which makes the head slower. If both limits are
      given, this one is applied second.
    - `accumulate_steps` updates once in that many runs of the program, with their mean gradient. With a
      `sample_ratio` below 1 it needs a fixed batch size. With `weights` or `ignore_index`, the mean is over
      the examples of all those runs, and `loss` must have no other term.
    - `decoupled_decay` multiplies the weights by `1 - lr * decoupled_decay` before each update.
    - `tally` is a small tensor to sum over the ranks, within an exchange that the step makes anyway.
    - `fetchable` lists the values inside the backbone that you will fetch, often `[]`. If it is given, layers
      are fused, and other intermediate values can no longer be fetched.
    """
    request = Request(
        loss_scaling=loss_scaling,
        grad_norm_clip=grad_norm_clip,
        backbone_grad_clip=backbone_grad_clip,
        accumulate_steps=accumulate_steps,
        decoupled_decay=decoupled_decay,
        tally=tally,
        fetchable=fetchable,
    )
    return build_step(optimizer, loss, request, record.failure)
