"""From a loss to a whole training step."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import paddle

from passes import Report
from passes.ir import Program, Value
from plsc import device
from plsc.distributed import collectives, job
from plsc.errors import UserError
from plsc.head.graph import HeadGraph, heads_of
from plsc.kernels.backbone import native_backbone_pass
from plsc.step import buckets, gradients, memory, skipping, update, variables
from plsc.step.accumulation import Accumulation
from plsc.step.choice import use_native
from plsc.step.loss_scaling import LossScaling, adjust_scale, create_scale
from plsc.step.merging import merge_updates_pass
from plsc.step.pipeline import Route, optimize_head

log = logging.getLogger("plsc")


@dataclass(frozen=True)
class Step:
    """What `minimize` made. The values can be fetched beside the loss."""

    skipped: Value  # bool [1]: the loss or a gradient was not finite on some rank, and nothing moved
    loss_scale: Value  # float32 [1]: the one that this run used
    reports: list[Report]  # one for each pass
    state_names: list[
        str
    ]  # variables, equal on all ranks, to save beside the parameters and the head's store
    loss: Value = None  # this rank's. Unlike the loss itself, it is fetched without another copy from a GPU.
    tallies: Value = None  # the sum of all ranks' `tally`


def minimize(
    optimizer: Any,
    loss: Value,
    *,
    loss_scaling: LossScaling | None = None,
    grad_norm_clip: float | None = None,
    backbone_grad_clip: float | None = None,
    accumulate_steps: int = 1,
    decoupled_decay: float = 0.0,
    tally: Value | None = None,
) -> Step:
    """Add the backward pass and the update to the current program, and run every pass. Call it on every rank.

    `loss` is a classifier's loss or any scalar, such as that plus other terms; the step descends its mean
    over the ranks. With `accumulate_steps`, every so-manyth run updates, by the mean gradient of those runs.
    `decoupled_decay` multiplies the weights by `1 - lr * decoupled_decay` before each update.
    `tally` is a few numbers to be summed over the ranks, in an exchange that the step makes anyway.
    """
    job.require_joined()
    program, startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
    classifiers = heads_of(program)
    heads: list[HeadGraph] = [classifier._graph for classifier in classifiers]
    limits = {"grad_norm_clip": grad_norm_clip, "backbone_grad_clip": backbone_grad_clip}
    _check_arguments(program, loss, limits, accumulate_steps)
    update.check_optimizer(optimizer, heads)
    clip = grad_norm_clip or update.global_norm_limit(optimizer)
    routes = [_route(head, optimizer, bool(clip), accumulate_steps) for head in heads]
    program._plsc_minimized = True
    tables = {head.table_name for head in heads}
    variables.broadcast_start_values(program, startup, skip=tables)

    with paddle.amp.auto_cast(enable=False):
        scale = create_scale(loss_scaling)
        scale_used = paddle.assign(scale)
        parameters = update.trainable_parameters(program, optimizer, heads)
        found = buckets.merge_and_sum(program, gradients.backward(loss, scale_used, heads, parameters))
        snapshot = skipping.Snapshot(
            program,
            skipping.running_statistics(program) + [head.adaptive.running for head in heads if head.adaptive],
        )
        # Times zero: only whether they are finite counts.
        watched = [value.detach().astype("float32").reshape([-1]) for value in (loss, *snapshot.current())]
        watched = (paddle.concat(watched) * 0).sum().reshape([1])

        window = Accumulation(accumulate_steps) if accumulate_steps > 1 else None
        if window:
            window.add_gradients(found, heads)
            watched = window.add(watched, [1])
        gradients.densify(found)
        flag = gradients.unscale(found, watched, scale_used)
        extra = [] if tally is None else [tally.astype("float32").reshape([-1])]
        sums = collectives.all_sum(paddle.concat([flag, *extra]))
        overflow = sums[:1] > 0
        if backbone_grad_clip:
            of_backbone = [each for each in found if each.parameters[0].name not in tables]
            gradients.clip_by_global_norm(of_backbone, backbone_grad_clip)
        if clip:
            gradients.clip_by_global_norm(found, clip)
        pairs = buckets.split(found)

        is_last = window.is_last if window else paddle.ones([1], "bool")
        applies = paddle.logical_and(is_last, ~overflow)
        *told, is_last, applies = skipping.on_host([overflow, scale_used, loss, sums, is_last, applies])
        skipped, scale_used, loss, sums = told
        tallies = None if tally is None else sums[1:]
        marker = paddle.assign(is_last)
        adjust_scale(loss_scaling, scale, overflow)
        if window:
            skipping.run_only_if(marker, skipping.ops_after(marker))
        applies = paddle.assign(applies)
        update.append_update(program, optimizer, pairs, heads, decoupled_decay)

        reports = []
        for classifier, head, route in zip(classifiers, heads, routes, strict=True):
            classifier._store, head_reports = optimize_head(program, startup, head, route)
            reports += head_reports
        native, here = bool(routes) and all(route.native for route in routes), device.current()
        if native and here.is_asynchronous:
            reports.append(merge_updates_pass(program, {parameter.name for parameter in parameters}))
        reports.append(skipping.skip_on_overflow_pass(program, applies, skipped, snapshot))
        if native and here.has_native_backbone:
            reports.append(native_backbone_pass(program))
    stored = {name for classifier in classifiers for name in classifier.store.variable_names}
    return Step(skipped, scale_used, reports, variables.state_names(program, stored), loss, tallies)


def _check_arguments(program: Program, loss: Value, limits: dict[str, float | None], runs: int) -> None:
    if not isinstance(loss, paddle.pir.Value) or any(size != 1 for size in loss.shape):
        raise UserError("plsc.minimize(optimizer, loss) needs a loss that is one number in a static program")
    if loss.get_defining_op() not in program.global_block().ops:
        raise UserError("call plsc.minimize under the program_guard in which the loss was built")
    if hasattr(program, "_plsc_minimized"):
        raise UserError("plsc.minimize has already been called on this program")
    for name, limit in limits.items():
        if limit is not None and not limit >= 0:
            raise UserError(f"{name} must be 0 (off) or more, not {limit}")
    if not isinstance(runs, int) or runs < 1:
        raise UserError(f"accumulate_steps must be a whole number above 0, not {runs!r}")


def _route(head: HeadGraph, optimizer: Any, clips: bool, runs: int) -> Route:
    """How the head will run; refused if that cannot fit in memory."""
    options, is_adam = head.options, update.is_adam(optimizer)
    is_summed = not options.model_parallel and job.world_size() > 1
    needs_gradient = update.clips_each_gradient(optimizer) or is_adam or is_summed or runs > 1
    native = use_native(options.kernels)
    route = Route(native, can_fuse=not (clips or needs_gradient), unique_indices=runs == 1)
    by_rows = options.center_update in ("lazy", "sampled")
    if clips and native and by_rows and not needs_gradient and job.rank() == 0:
        log.warning(
            "grad_norm_clip counts the centres' gradient, so their update cannot be fused and the head's "
            "step is several times slower. backbone_grad_clip clips the backbone alone, as arcface_torch does"
        )
    if is_adam and options.center_update != "sampled" and options.center_dtype == "float32":
        options = replace(options, center_update="dense")
    state_tables = 2 if is_adam else int(update.center_momentum(optimizer, head) > 0)
    batch = max(head.features.shape[0], 1)
    memory.check_fits(
        memory.Footprint(options, head.shards, batch, state_tables, route.native, route.can_fuse, runs)
    )
    return route
