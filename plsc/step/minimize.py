"""From a loss to a whole training step."""

from dataclasses import dataclass, replace
from typing import Any

import paddle

from passes import Report
from passes.ir import Program, Value
from plsc.distributed import job
from plsc.errors import UserError
from plsc.head.graph import HeadGraph, heads_of
from plsc.kernels.backbone import native_backbone_pass
from plsc.kernels.choice import use_native
from plsc.step import gradients, memory, skipping, update, variables
from plsc.step.accumulation import Accumulation
from plsc.step.loss_scaling import LossScaling, adjust_scale, create_scale
from plsc.step.pipeline import Route, optimize_head


@dataclass(frozen=True)
class Step:
    """What `minimize` made. The values can be fetched beside the loss."""

    skipped: Value  # bool [1]: the loss or a gradient was not finite on some rank, and nothing moved
    loss_scale: Value  # float32 [1]: the one that this run used
    reports: list[Report]  # one for each pass
    state_names: list[
        str
    ]  # variables, equal on all ranks, to save beside the parameters and the head's store


def minimize(
    optimizer: Any,
    loss: Value,
    *,
    loss_scaling: LossScaling | None = None,
    grad_norm_clip: float | None = None,
    accumulate_steps: int = 1,
    decoupled_decay: float = 0.0,
) -> Step:
    """Add the backward pass and the update to the current program, and run every pass. Call it on every rank.

    `loss` is a classifier's loss or any scalar, such as that plus other terms; the step descends its mean
    over the ranks. With `accumulate_steps`, every so-manyth run updates, by the mean gradient of those runs.
    `decoupled_decay` multiplies the weights by `1 - lr * decoupled_decay` before each update.
    """
    job.require_joined()
    program, startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
    classifiers = heads_of(program)
    heads: list[HeadGraph] = [classifier._graph for classifier in classifiers]
    _check_arguments(program, loss, grad_norm_clip, accumulate_steps)
    update.check_optimizer(optimizer, heads)
    clip = grad_norm_clip or update.global_norm_limit(optimizer)
    routes = [_route(head, optimizer, bool(clip), accumulate_steps) for head in heads]
    program._plsc_minimized = True
    variables.broadcast_start_values(program, startup, skip={head.table_name for head in heads})

    with paddle.amp.auto_cast(enable=False):
        scale = create_scale(loss_scaling)
        scale_used = paddle.assign(scale)
        found = gradients.backward(
            loss, scale_used, heads, update.trainable_parameters(program, optimizer, heads)
        )
        statistics = skipping.running_statistics(program) + [
            head.adaptive.running for head in heads if head.adaptive
        ]
        copies = skipping.snapshot(program, statistics)
        # Times zero: only whether they are finite counts.
        watched = paddle.concat(
            [value.detach().astype("float32").reshape([-1]) for value in (loss, *statistics)]
        )
        watched = (watched * 0).sum().reshape([1])

        gradients.sum_over_ranks(found)
        window = Accumulation(accumulate_steps) if accumulate_steps > 1 else None
        if window:
            window.add_gradients(found, heads)
            watched = window.add(watched, [1])
        gradients.densify(found)
        overflow = gradients.unscale(found, watched, scale_used)
        adjust_scale(loss_scaling, scale, overflow)
        if window:
            skipping.run_only_if(window.is_last, skipping.ops_after(overflow))
        if clip:
            gradients.clip_by_global_norm(found, clip)
        applies = paddle.logical_and(window.is_last, ~overflow) if window else ~overflow
        update.append_update(program, optimizer, found, heads, decoupled_decay)

        reports = []
        for classifier, head, route in zip(classifiers, heads, routes, strict=True):
            classifier._store, head_reports = optimize_head(program, startup, head, route)
            reports += head_reports
        reports.append(skipping.skip_on_overflow_pass(program, applies, overflow, statistics, copies))
        if routes and all(route.native for route in routes) and not job.on_gpu():
            reports.append(native_backbone_pass(program))
    stored = {name for classifier in classifiers for name in classifier.store.variable_names}
    return Step(overflow, scale_used, reports, variables.state_names(program, stored))


def _check_arguments(program: Program, loss: Value, clip: float | None, runs: int) -> None:
    if not isinstance(loss, paddle.pir.Value) or any(size != 1 for size in loss.shape):
        raise UserError("plsc.minimize(optimizer, loss) needs a loss that is one number in a static program")
    if loss.get_defining_op() not in program.global_block().ops:
        raise UserError("call plsc.minimize under the program_guard in which the loss was built")
    if hasattr(program, "_plsc_minimized"):
        raise UserError("plsc.minimize has already been called on this program")
    if clip is not None and not clip >= 0:
        raise UserError(f"grad_norm_clip must be 0 (off) or more, not {clip}")
    if not isinstance(runs, int) or runs < 1:
        raise UserError(f"accumulate_steps must be a whole number above 0, not {runs!r}")


def _route(head: HeadGraph, optimizer: Any, clips: bool, runs: int) -> Route:
    """How the head will run; refused if that cannot fit in memory."""
    options, is_adam = head.options, update.is_adam(optimizer)
    is_summed = not options.model_parallel and job.world_size() > 1
    needs_gradient = clips or update.clips_each_gradient(optimizer) or is_adam or is_summed or runs > 1
    route = Route(use_native(options.kernels), can_fuse=not needs_gradient, unique_indices=runs == 1)
    if is_adam and options.center_update != "sampled" and options.center_dtype == "float32":
        options = replace(options, center_update="dense")
    state_tables = 2 if is_adam else int(update.center_momentum(optimizer, head) > 0)
    batch = max(head.features.shape[0], 1)
    memory.check_fits(
        memory.Footprint(options, head.shards, batch, state_tables, route.native, route.can_fuse, runs)
    )
    return route
