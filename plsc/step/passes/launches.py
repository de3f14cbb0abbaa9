"""Fewer kernels in the forward and backward passes, for a device on which each one costs a launch."""

from collections import defaultdict
from collections.abc import Iterator

import paddle

from passes import ir
from passes.ir import Operation, Program
from passes.report import Census, Report
from plsc import device
from plsc.kernels.operators import FLOAT_TYPES
from plsc.step import buckets
from plsc.step.gradients import is_table
from plsc.step.passes.draft import Draft
from plsc.step.variables import create_scratch


def pass_gradients_through_sums(draft: Draft) -> Iterator[Report]:
    if _may_drop_values(draft):
        census = Census(draft.program)
        _pass_gradients_through_sums(draft.program, {each.value.hash() for each in draft.gradients})
        yield from census.report_if_changed("sum_gradient_pass", "backbone")


def cast_parameters_together(draft: Draft) -> Iterator[Report]:
    if _may_drop_values(draft) and draft.plan.has_native_update:
        census = Census(draft.program)
        _cast_parameters_together(draft.program)
        yield from census.report_if_changed("joint_cast_pass", "backbone")


def put_gradients_in_buckets(draft: Draft) -> Iterator[Report]:
    """Buckets also save exchanges, so several ranks take them on any device."""
    if draft.plan.machine.ranks > 1 or device.current().pays_for_launches:
        census = Census(draft.program)
        sums = draft.plan.optimizing.runs == 1
        draft.gradients = buckets.merge(draft.program, draft.gradients, sums, draft.plan.has_native_update)
        yield from census.report_if_changed("bucket_pass", "gradients")


def _may_drop_values(draft: Draft) -> bool:
    return draft.fetchable == [] and device.current().pays_for_launches


def _pass_gradients_through_sums(program: Program, kept: set[int]) -> None:
    """Without broadcasting, both gradients of a sum are its own. Paddle would copy it twice."""
    for op in [op for op in program.global_block().ops if ir.kind(op) == "add_grad"]:
        whole = op.operand_source(2)
        parts = [each for each in op.results() if each.initialized()]
        are_copies = all(each.shape == whole.shape and each.dtype == whole.dtype for each in parts)
        if are_copies and -1 not in whole.shape and kept.isdisjoint(each.hash() for each in parts):
            for each in parts:
                each.replace_all_uses_with(whole)
            ir.erase([op])


def _cast_parameters_together(program: Program) -> None:
    written = {each.hash() for each in ir.written_variables(program)}
    by_type: dict[paddle.dtype, list[Operation]] = defaultdict(list)
    for op in program.global_block().ops:
        if ir.kind(op) != "cast" or ir.producer(op.operand_source(0)) != "parameter":
            continue
        source = op.operand_source(0)
        is_plain = source.hash() not in written and not source.is_distributed and not is_table(source)
        if is_plain and source.dtype == paddle.float32 and op.result(0).dtype in FLOAT_TYPES[1:]:
            by_type[op.result(0).dtype].append(op)
    for dtype, casts in by_type.items():
        sources = [op.operand_source(0) for op in casts]
        room = [create_scratch(source.shape, dtype) for source in sources]
        with ir.inserting_before(casts[0]):
            parts = device.current().call("many_casts", parts=sources, casts=room)
        for op, part in zip(casts, parts, strict=True):
            op.result(0).replace_all_uses_with(part)
        ir.erase(casts)
