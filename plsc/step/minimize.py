"""From a loss to a whole training step: plan it, write it plainly, and run the passes."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle

from passes import Report, ir, patches
from passes.ir import Program, Value
from plsc import device
from plsc.declarations import checked, default
from plsc.distributed import collectives, job, joining
from plsc.errors import UserError
from plsc.head.graph import HeadGraph, draft_of
from plsc.step import buckets, gradients, launches, machine, update, variables
from plsc.step.accumulation import Accumulation
from plsc.step.backbone_memory import BackboneMemory
from plsc.step.loss_scaling import LossScaling, adjust_scale, create_scale
from plsc.step.passes import PASSES
from plsc.step.passes.draft import Draft
from plsc.step.plan import Head, Plan, make_plan
from plsc.step.snapshot import Snapshot, current

log = logging.getLogger("plsc")


@dataclass(frozen=True)
class Step:
    """The result of `plsc.minimize`. Its first four attributes are values that you can fetch.

    - `loss` is this rank's loss. On a GPU, fetching it needs no additional copy.
    - `skipped` is true if the loss or a gradient was not finite on some rank, so that nothing was updated.
    - `loss_scale` is the loss scale that the step used.
    - `tallies` is the sum of all ranks' `tally`.
    - `plan` prints the kernels and the update that were chosen, and the reason for each fallback.
    - `reports` has a `passes.Report` for each pass.
    - `state_names` lists the variables to save in addition to the parameters and the classifier's `store`.
    """

    skipped: Value
    loss_scale: Value
    reports: list[Report]
    state_names: list[str]
    loss: Value = None
    tallies: Value = None
    plan: Plan | None = None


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
    joining.require_joined()
    program, startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
    _check_loss(program, loss)
    heads, runs = draft_of(program).heads, checked("accumulate_steps", accumulate_steps)
    backbone_clip = checked("backbone_grad_clip", backbone_grad_clip)
    clip = checked("grad_norm_clip", grad_norm_clip) or update.global_norm_limit(optimizer)
    optimizing = update.describe(optimizer, [head.options for head in heads], bool(grad_norm_clip), runs)
    backbone = BackboneMemory.of(program, optimizing.optimizer, {head.table_name for head in heads})
    plan = make_plan(
        [_asked(head, loss) for head in heads],
        optimizing,
        machine.survey(any(head.options.kernels != "graph" for head in heads), reserved=backbone.total),
    )
    weight = _weight_of_a_run(heads, loss) if runs > 1 else None
    clones = draft_of(program).finish()
    device.current().prepare_for_training()
    ir.separate(program)
    tables = {head.table_name for head in heads}
    variables.broadcast_start_values(program, startup, skip=tables)
    variables.record_rank_of_shards(program)

    with paddle.amp.auto_cast(enable=False):
        snapshot = Snapshot(program)
        scale = create_scale(loss_scaling)
        scale_used = paddle.assign(scale)
        parameters = update.trainable_parameters(program, optimizer, heads)
        parameters += [head.table for head in heads if head.has_term_in(loss)]
        found = gradients.backward(loss, scale_used, heads, parameters)
        if fetchable == [] and device.current().is_asynchronous:
            launches.reduce(program, found)
        found = buckets.merge(program, found, runs == 1)
        remembered = [variable for head in heads for variable in head.margin.state]
        statistics = current(ir.running_statistics(program) + remembered)
        # Times zero: only whether they are finite counts.
        watched = [value.detach().astype("float32").reshape([-1]) for value in (loss, *statistics)]
        watched = (paddle.concat(watched) * 0).sum().reshape([1])

        is_last, window = paddle.ones([1], "bool"), Accumulation(runs, weight) if runs > 1 else None
        if window:
            window.add_dense(found)
        else:
            gradients.densify(found)
        flag = gradients.unscale(found, watched, scale_used)
        if window:
            window.add_rows(found, heads)
            flag, is_last = window.add(flag, [1]), window.is_last
        extra = [] if tally is None else [tally.astype("float32").reshape([-1])]
        sums = collectives.all_sum(paddle.concat([flag, *extra]))
        overflow = sums[:1] > 0
        if not window:
            _clip(found, tables, backbone_clip, clip)

        told = [overflow, scale_used, loss, sums, is_last, paddle.logical_and(is_last, ~overflow)]
        skipped, scale_used, loss, sums, is_last, applies = _on_host(told)
        tallies, is_last = None if tally is None else sums[1:], paddle.assign(is_last)
        adjust_scale(loss_scaling, scale, overflow)
        if runs > 1:
            ir.run_the_rest_only_if(is_last)
        applies = paddle.assign(applies)
        if window:  # once for the whole window
            buckets.sum_over_ranks(found)
            _clip(found, tables, backbone_clip, clip)
        gradients.densify(found)
        update.append_update(program, optimizer, buckets.split(found), heads, decoupled_decay)

        names = {each.name for each in parameters if not gradients.is_table(each)} - tables
        draft = Draft(program, startup, plan, heads, names, applies, skipped, snapshot, fetchable, clones)
        reports = [report for each in PASSES for report in each(draft)]

    for each in (program, *clones):
        patches.speed_up(each)
    for fallback in draft.plan.fallbacks:
        if fallback.warns and job.rank() == 0:
            log.warning(fallback.reason)
    stored = {name for _, _, store in draft.laid_out_heads() for name in store.variable_names}
    return Step(
        skipped, scale_used, reports, variables.state_names(program, stored), loss, tallies, draft.plan
    )


def _clip(
    found: list[gradients.Gradient], tables: set[str], of_backbone: float | None, of_all: float | None
) -> None:
    if of_backbone:
        gradients.clip_by_global_norm([x for x in found if x.parameters[0].name not in tables], of_backbone)
    if of_all:
        gradients.densify(found)
        gradients.clip_by_global_norm(found, of_all)


def _weight_of_a_run(heads: Sequence[HeadGraph], loss: Value) -> Value | None:
    weighted = [head for head in heads if head.total_weight is not None]
    if weighted and not loss.is_same(weighted[0].loss):
        raise UserError(
            "with weights or ignore_index, accumulate_steps needs the classifier's loss as it is: other "
            "terms are averaged by another rule. Use a larger batch in place of accumulate_steps"
        )
    return weighted[0].total_weight if weighted else None


def _asked(head: HeadGraph, loss: Value) -> Head:
    options, readers = head.options, head.other_readers()
    obstacle = "the loss has a separate term on the centres" if head.has_term_in(loss) else None
    if readers and (options.center_update == "lazy" or options.center_dtype != "float32"):
        obstacle = (
            obstacle or f"{readers[0].name()} reads the centres, and would see rows that are out of date"
        )
    return Head(
        options,
        max(head.own_features.shape[0], 1),
        ir.dtype_name(head.product_dtype),
        obstacle,
        bool(readers),
    )


def _check_loss(program: Program, loss: Value) -> None:
    if not isinstance(loss, paddle.pir.Value) or any(size != 1 for size in loss.shape):
        raise UserError("plsc.minimize(optimizer, loss) needs a loss that is one number in a static program")
    if loss.get_defining_op() not in program.global_block().ops:
        raise UserError("call plsc.minimize under the program_guard in which the loss was built")
    if draft_of(program).is_minimized:
        raise UserError("plsc.minimize has already been called on this program")


def _on_host(values: Sequence[Value]) -> list[Value]:
    """Small values where a branch or a fetch can read them, in one copy: the step's one wait for a GPU."""
    joined = paddle.concat([value.astype("float32").reshape([-1]) for value in values])
    parts = paddle.split(device.current().download(joined), [math.prod(value.shape) for value in values])
    return [part.astype(value.dtype).reshape(value.shape) for part, value in zip(parts, values, strict=True)]
