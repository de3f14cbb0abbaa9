"""Ops that compute nothing new in a run, but cost a GPU's host as much time as any other.

before: full | assign_value | arange         in every run
after:  a variable that the startup program fills

before: a reshape to the same shape, or a transpose that undoes the one before it
after:  its input

before: data -> the executor's check of where it lies -> our operator on many tensors
after:  data that is declared to be on the device -> that operator
"""

from collections.abc import Iterator

import paddle

from passes import ir
from passes.ir import Operation, Program, Value
from passes.report import Census, Report
from plsc import device
from plsc.kernels import operators
from plsc.step.passes.draft import Draft
from plsc.step.variables import SCRATCH

_CONSTANTS = ("full", "assign_value", "arange")
_MOST_CONSTANT_BYTES = 1 << 16


def remove_idle_ops(draft: Draft) -> Iterator[Report]:
    if draft.fetchable == [] and draft.plan.has_native_update:
        census = Census(draft.program)
        _remove_views(draft.program)
        _move_constants(draft.program, draft.startup)
        ir.share_constants(draft.program, older=())
        _declare_on_the_device(draft.program)
        yield from census.report_if_changed("idle_ops_pass", "step")


def _readers(value: Value) -> list[Operation]:
    """An op that takes a list reads it through a `combine`."""
    readers = []
    for op in ir.users(value):
        readers += ir.users(op.result(0)) if ir.kind(op) == "combine" else [op]
    return readers


def _is_written(value: Value) -> bool:
    return value.persistable or any(op.name().endswith("_") for op in _readers(value))


def _remove_views(program: Program) -> None:
    for op in program.global_block().ops:
        source = _same_as(op)
        if source is None or op.result(0).use_empty():
            continue
        if not _is_written(source) and not _is_written(op.result(0)):
            op.result(0).replace_all_uses_with(source)
            ir.erase([op])


def _same_as(op: Operation) -> Value | None:
    if ir.kind(op) not in ("reshape", "transpose"):
        return None
    source = op.operand_source(0)
    if ir.kind(op) == "reshape":
        return source if source.shape == op.result(0).shape and -1 not in source.shape else None
    earlier = source.get_defining_op()
    if ir.kind(earlier) != "transpose":
        return None
    axes = [earlier.attrs()["perm"][axis] for axis in op.attrs()["perm"]]
    return earlier.operand_source(0) if axes == list(range(source.ndim)) else None


def _move_constants(program: Program, startup: Program) -> None:
    moved: dict[str, Value] = {}
    for op in filter(_is_a_constant_on_the_device, program.global_block().ops):
        ops = [*(each.get_defining_op() for each in op.operands_source()), op]
        key = repr([(ir.kind(each), _settings(each)) for each in ops])
        old = op.result(0)
        if key in moved:
            old.replace_all_uses_with(moved[key])
            ir.erase([op])
            continue
        name = paddle.utils.unique_name.generate(SCRATCH)
        moved[key] = ir.declare_variable(program, name, old.shape, old.dtype, device.current().place)
        old.replace_all_uses_with(moved[key])
        for each in ops:
            startup.global_block().move_op_to_block_end(each)
        with ir.appending_to(startup):
            old.persistable = True
            ir.give_name(old, name)


def _settings(op: Operation) -> list[object]:
    return [op.attrs().get(name) for name in ("shape", "dtype", "value", "values")]


def _is_a_constant_on_the_device(op: Operation) -> bool:
    """Constants on the host are left alone, because they are other ops' attributes."""
    if ir.kind(op) not in _CONSTANTS or op.attrs()["place"].is_cpu_place():
        return False
    value = op.result(0)
    has_own_inputs = all(ir.producer(each) == "full" and each.has_one_use() for each in op.operands_source())
    is_small = -1 not in value.shape and ir.size_in_bytes(value) <= _MOST_CONSTANT_BYTES
    return has_own_inputs and is_small and not value.use_empty() and not _is_written(value)


def _declare_on_the_device(program: Program) -> None:
    """These operators refuse a variable that is elsewhere, so nothing is lost."""
    for name, old in ir.variables(program).items():
        in_lists = all(ir.kind(op) == "combine" for op in ir.users(old))
        readers = _readers(old)
        if ir.producer(old) == "data" and in_lists and readers and all(map(operators.name_of, readers)):
            new = ir.declare_variable(program, name, old.shape, old.dtype, device.current().place)
            old.replace_all_uses_with(new)
            ir.erase([old.get_defining_op()])
