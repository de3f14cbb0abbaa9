"""From a loss to a whole training step: plan it, write it plainly, and run the passes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import paddle

from passes import Report, ir, patches
from passes.ir import Program, Value
from plsc import device
from plsc.distributed import job, joining
from plsc.errors import UserError
from plsc.head.graph import HeadGraph, draft_of
from plsc.step import gradients, machine, update, variables
from plsc.step.backbone_memory import BackboneMemory
from plsc.step.ending import Ending
from plsc.step.passes import ON_THE_GRADIENTS, ON_THE_NETWORK, ON_THE_UPDATE, Pass
from plsc.step.passes.draft import Draft
from plsc.step.plan import Head, Plan, make_plan
from plsc.step.request import Request

log = logging.getLogger("plsc")


@dataclass(frozen=True)
class Step:
    """The result of `plsc.minimize`. Its first four attributes are values that you can fetch.

    On a GPU, a run that fetches anything waits for the device, so fetch only in the steps that you log.

    - `loss` is this rank's loss.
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


def build_step(optimizer: Any, loss: Value, request: Request, trial: machine.Trial | None = None) -> Step:
    """Without a `trial`, kernels that can be built are taken unchecked."""
    joining.require_joined()
    program = paddle.static.default_main_program()
    startup = paddle.static.default_startup_program()
    _check_loss(program, loss)
    heads = draft_of(program).heads
    plan = plan_step(optimizer, loss, request, trial)
    weight = _weight_of_a_run(heads, loss) if request.accumulate_steps > 1 else None
    draft = Draft(program, startup, plan, heads, request.fetchable, draft_of(program).finish())
    device.current().prepare_for_training(program)
    ir.separate(program)
    variables.broadcast_start_values(program, startup, skip=draft.tables)
    variables.record_rank_of_shards(program)

    with paddle.amp.auto_cast(enable=False):
        tally = None if request.tally is None else request.tally.astype("float32").reshape([-1])
        reports = _run(ON_THE_NETWORK, draft)
        ending = Ending(draft, replace(request, tally=tally), weight)
        parameters = update.trainable_parameters(program, optimizer, heads)
        draft.parameters = {each.name for each in parameters if not gradients.is_table(each)}
        parameters += [head.table for head in heads if head.has_term_in(loss)]
        draft.gradients = gradients.backward(loss, ending.scale_used, heads, parameters)
        reports += _run(ON_THE_GRADIENTS, draft)
        told = ending.write(optimizer, loss)
        reports += _run(ON_THE_UPDATE, draft)

    for each in (program, *draft.clones):
        patches.speed_up(each)
    for fallback in draft.plan.fallbacks:
        if fallback.warns and job.rank() == 0:
            log.warning(fallback.reason)
    stored = {name for _, _, store in draft.laid_out_heads() for name in store.variable_names}
    state_names = variables.state_names(program, stored)
    return Step(told.skipped, told.loss_scale, reports, state_names, told.loss, told.tallies, draft.plan)


def _run(passes: Sequence[Pass], draft: Draft) -> list[Report]:
    return [report for each in passes for report in each(draft)]


def plan_step(
    optimizer: Any, loss: Value, request: Request, trial: machine.Trial | None = None, builds: bool = True
) -> Plan:
    """Plan the step for the current program's forward pass. With `builds=False`, no kernel is built."""
    program = paddle.static.default_main_program()
    heads = draft_of(program).heads
    options = [head.options for head in heads]
    optimizing = update.describe(optimizer, options, bool(request.grad_norm_clip), request.accumulate_steps)
    backbone = BackboneMemory.of(program, optimizing.optimizer, {head.table_name for head in heads})
    families = machine.families_for(program, options, request.fetchable)
    found = machine.survey(families, trial, builds, reserved=backbone.total)
    return make_plan([_asked(head, loss) for head in heads], optimizing, found)


def _weight_of_a_run(heads: Sequence[HeadGraph], loss: Value) -> Value | None:
    weighted = [head for head in heads if head.total_weight is not None]
    if weighted and not loss.is_same(weighted[0].loss):
        raise UserError(
            "with weights or ignore_index, accumulate_steps needs the classifier's loss as it is: other "
            "terms are averaged by another rule. Use a larger batch in place of accumulate_steps"
        )
    return weighted[0].total_weight if weighted else None


def _asked(head: HeadGraph, loss: Value) -> Head:
    options = head.options
    readers = head.other_readers()
    obstacle = None
    if head.has_term_in(loss):
        obstacle = "the loss has a separate term on the centres"
    elif readers and (options.center_update == "lazy" or options.center_dtype != "float32"):
        obstacle = f"{readers[0].name()} reads the centres, and would see rows that are out of date"
    return Head(
        options,
        batch=max(head.own_features.shape[0], 1),
        features=ir.dtype_name(head.product_dtype),
        obstacle_to_rows=obstacle,
        is_read=bool(readers),
    )


def _check_loss(program: Program, loss: Value) -> None:
    if not isinstance(loss, paddle.pir.Value) or any(size != 1 for size in loss.shape):
        raise UserError("plsc.minimize(optimizer, loss) needs a loss that is one number in a static program")
    if loss.get_defining_op() not in program.global_block().ops:
        raise UserError("call plsc.minimize under the program_guard in which the loss was built")
    if draft_of(program).is_minimized:
        raise UserError("plsc.minimize has already been called on this program")
