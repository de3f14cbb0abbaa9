"""Small edits and queries on PIR programs, for this package's passes and for `plsc`'s own.

Paddle's private API enters the package here. Paddle 2.6 lacks most of it, so nothing is looked up on import.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops as ops
from paddle.base import core, framework

from passes.errors import PassError

__all__ = ["ops"]

Program = Any
Operation = Any
Value = Any

RING = 0
VARIABLES = ("builtin.parameter", "pd_op.data")
# The operands that an in-place op overwrites. Every other in-place op overwrites its first operand.
_WRITTEN_OPERANDS = {"assign_out_": (1,), "update_loss_scaling_": (2, 3, 4)}
_NORMS = ("batch_norm_", "sync_batch_norm_")
# The ops that `hoist` may move. Programs compute their indices with these.
_MOVABLE = re.compile(
    "data|full.*|arange|assign|cast|shape.*|reshape|flatten|(un)?squeeze|transpose|tile|expand|(strided_)?slice"
    "|combine|concat|stack|split.*|unbind|add|subtract|multiply|scale|remainder|floor_divide|clip|where"
    "|(not_)?equal|(less|greater)_(than|equal)|argsort|cumsum|masked_select|scatter"
)
_LEAST_SHARED_BYTES = 1 << 20
_shared: deque[Any] = deque(maxlen=4)
# Paddle's own methods, taken before `passes.patches` wraps them.
_find_variable = core._Scope.find_var
_make_variable = core._Scope.var
STORES = {"builtin.set_parameter": "parameter_name", "builtin.shadow_output": "output_name"}


def is_program_desc(program: Program) -> bool:
    return isinstance(program, framework.Program)


def is_program(program: Program) -> bool:
    return is_program_desc(program) or isinstance(program, paddle.pir.Program)


def kind(op: Operation) -> str:
    """The op's name without its dialect: "gather" for pd_op.gather."""
    return op.name().split(".", 1)[-1]


def producer(value: Value) -> str:
    """The kind of the op that defines `value`."""
    return kind(value.get_defining_op())


def operand(op: Operation, name: str) -> Value:
    """The input called `name`, or None if the op has no such input or it was left out."""
    names = op.get_input_names()
    value = op.operand_source(names.index(name)) if name in names else None
    return value if value is not None and value.initialized() else None


def is_optimizer(op: Operation) -> bool:
    return op.name().startswith("pd_op.") and not op.num_regions() and "param" in op.get_input_names()


def users(value: Value) -> list[Operation]:
    return list({op.id(): op for op in value.all_used_ops()}.values())


def walk(block: Any) -> Iterator[Operation]:
    """Every op of `block`, those inside control flow included."""
    for op in block.ops:
        yield op
        if op.num_regions():  # Even an empty `blocks()` is slow: its iterator ends by a C++ exception.
            for inner in op.blocks():
                yield from walk(inner)


def positions(program: Program) -> dict[int, int]:
    """Each op's place in program order, by `op.id()`."""
    return {op.id(): place for place, op in enumerate(walk(program.global_block()))}


def literal(value: Value) -> float | None:
    """The number that `value` holds, if the program states it."""
    op = value.get_defining_op()
    return op.attrs()["value"] if kind(op) == "full" else None


def is_scalar(value: Value) -> bool:
    return all(size == 1 for size in value.shape)


def known_size(value: Value) -> int | None:
    return None if -1 in value.shape else math.prod(value.shape)


def is_overwritten(value: Value) -> bool:
    """Whether `value` may hold other numbers later in a run than it does now."""
    writers = (value.get_defining_op(), *users(value))
    return value.persistable or any(op.name().endswith("_") for op in writers)


def hoist(values: Sequence[Value], limit: Operation) -> bool:
    """Move what computes `values` ahead of the op `limit`, if that is sure to leave them the same."""
    order = {op.id(): place for place, op in enumerate(limit.get_parent_block().ops)}
    late = {}
    pending = [value.get_defining_op() for value in values]
    while pending:
        op = pending.pop()
        if op.id() not in order or op == limit:
            return False
        if order[op.id()] > order[limit.id()] and op.id() not in late:
            sources = [value for value in op.operands_source() if value.initialized()]
            if not _MOVABLE.fullmatch(kind(op)) or any(map(is_overwritten, sources)):
                return False
            late[op.id()] = op
            pending += [value.get_defining_op() for value in sources]
    for op in sorted(late.values(), key=lambda op: order[op.id()]):
        op.move_before(limit)
    return True


def constant(array: np.ndarray) -> Value:
    dtype = getattr(paddle, array.dtype.name)
    return ops.assign_value(list(array.shape), dtype, array.ravel().tolist(), any_place())


def share_constants(program: Program, older: Container[int]) -> None:
    """Merge equal constants, except for the ops in `older`. A small step's time depends on its op count."""
    first: dict[str, Value] = {}
    for op in program.global_block().ops:
        is_new_constant = op.id() not in older and kind(op) in ("full", "full_int_array")
        if is_new_constant and not is_overwritten(op.result(0)) and not op.result(0).has_name:
            kept: Value = first.setdefault(repr(sorted(op.attrs().items())), op.result(0))
            if not kept.is_same(op.result(0)):
                op.result(0).replace_all_uses_with(kept)
                erase([op])


def cast(value: Value, dtype: Any) -> Value:
    return value if value.dtype == dtype else ops.cast(value, dtype)


def put_rows(table: Value, index: Value, rows: Value) -> Value:
    """Overwrite rows in place. `scatter_` is the faster, but has no bfloat16 kernel on a CPU."""
    if table.dtype == paddle.bfloat16:
        return ops.index_put_(table, [index], rows, False)
    return ops.scatter_(table, index, rows, True)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


def set_shape(value: Value, shape: Sequence[int]) -> None:
    value.set_type(core.pir.create_shaped_type(value.type(), list(shape)))


def set_vector_type(vector: Value, elements: Sequence[Value]) -> None:
    vector.set_type(core.pir.create_vec_type([element.type() for element in elements]))


def size_in_bytes(value: Value) -> int:
    return math.prod(value.shape) * core.size_of_dtype(value.dtype)


def static_mode() -> contextlib.AbstractContextManager[None]:
    return _tracing_with(None)


@contextlib.contextmanager
def dynamic_mode() -> Iterator[None]:
    """Ops run at once inside, on the host. Unlike Paddle's own guard, it keeps the program and its names."""
    with (
        _tracing_with(paddle.base.dygraph.tracer.Tracer()),
        framework._dygraph_place_guard(paddle.CPUPlace()),
    ):
        yield


@contextlib.contextmanager
def _tracing_with(tracer: Any) -> Iterator[None]:
    """Switch the mode of this thread only. Paddle's own guard also affects threads that start meanwhile."""
    own = vars(framework.global_var)
    inherited = framework._dygraph_tracer_
    before = own["_dygraph_tracer_"]
    own["_dygraph_tracer_"] = tracer
    core._switch_tracer(tracer)
    try:
        yield
    finally:
        own["_dygraph_tracer_"] = before
        framework._dygraph_tracer_ = inherited
        core._switch_tracer(before)


def is_eager(thing: Any) -> bool:
    return isinstance(thing, core.eager.Tensor)


def plain_buffers(layer: Any) -> list[str]:
    """The names of a Layer's tensors that are neither parameters nor in its `state_dict`."""
    return [name for name in layer._buffers if name in layer._non_persistable_buffer_names_set]


@contextlib.contextmanager
def appending_to(program: Program, startup: Program = None) -> Iterator[None]:
    """Ops built inside go to the end of `program`, whatever mode and program the caller is in."""
    with static_mode(), paddle.static.program_guard(program, startup):
        yield


@contextlib.contextmanager
def inserting_before(op: Operation) -> Iterator[None]:
    """Ops built inside go, in order, just before `op`, which must outlive the block."""
    with appending_to(op.get_parent_block().program):
        paddle.pir.set_insertion_point(op)
        yield


@contextlib.contextmanager
def inserting_after(op: Operation) -> Iterator[None]:
    with appending_to(op.get_parent_block().program):
        paddle.pir.set_insertion_point_after(op)
        yield


def variables(program: Program) -> dict[str, Value]:
    """The parameters and other persistent variables that `program` declares, by name."""
    declared = (op.result(0) for op in program.global_block().ops if op.name() in VARIABLES)
    return {value.name: value for value in declared if value.persistable}


def declare_variable(
    program: Program, name: str, shape: Sequence[int], dtype: Any, place: Any = None
) -> Value:
    """Let `program` use the scope's variable `name`."""
    with appending_to(program):
        paddle.pir.reset_insertion_point_to_start()
        if place is None:
            value = paddle.static.data(name, list(shape), dtype)
        else:
            value = data_at(place, name, shape, dtype)
    value.persistable = True
    return value


def create_parameter(name: str, shape: Sequence[int], initializer: Any, dtype: Any, **settings: Any) -> Value:
    """A parameter whose initial value is what `initializer` returns."""
    with appending_to(paddle.static.default_main_program()):
        return paddle.pir.core.create_parameter(dtype, shape, name, initializer=initializer, **settings)


def written_variables(program: Program) -> list[Value]:
    """The variables that `program` overwrites, at any depth of control flow."""
    written = running_statistics(program)
    for op in walk(program.global_block()):
        if op.name().endswith("_") and kind(op) not in _NORMS and op.num_operands():
            written += map(op.operand_source, _WRITTEN_OPERANDS.get(kind(op), (0,)))
    found = {}
    for value in written:
        source = value.get_defining_op()
        if source and source.name() in VARIABLES and value.persistable:
            found[value.hash()] = value
    return list(found.values())


def takes_batch_statistics(norm: Operation) -> bool:
    flags = norm.attrs()
    return not flags["use_global_stats"] and (not flags["is_test"] or flags["trainable_statistics"])


def running_statistics(program: Program) -> list[Value]:
    """The means and variances that batch norms overwrite.

    A custom operator that is a batch norm has the inputs `running_mean` and `running_variance`, and says in
    its attribute `from_batch` whether it writes them.
    """
    found = []
    for op in walk(program.global_block()):
        if kind(op) in _NORMS and takes_batch_statistics(op):
            found += [operand(op, "mean"), operand(op, "variance")]
        elif op.name().startswith("custom_op.") and op.name().endswith("_") and op.attrs().get("from_batch"):
            names = [name.partition("@")[0] for name in op.get_input_names()]
            found += [op.operand_source(names.index(name)) for name in ("running_mean", "running_variance")]
    return found


def outermost(op: Operation) -> Operation:
    """`op`, or the branch or loop of the program's own block that it is in."""
    parent = op.get_parent_block().parent_op
    return op if parent.name() == "builtin.module" else outermost(parent)


def write_program(program: Program, file: str) -> None:
    core.serialize_pir_program(program, file)


def read_program(file: str) -> Program:
    program = paddle.pir.Program()
    core.deserialize_pir_program(file, program)
    return program


def input_of_program_desc(content: bytes) -> list[int]:
    """The shape of the first feed."""
    block = core.ProgramDesc(content).block(0)
    every = list(map(block.op, range(block.op_size())))
    name = next(op for op in every if op.type() == "feed").output("Out")[0]
    return block.find_var(name.encode()).shape()


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    own = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, own)


def convolution_biases_in(dtype: str) -> contextlib.AbstractContextManager[None]:
    """Under mixed precision, a float32 bias would widen the image, and with it the batch norm behind it."""
    module = paddle.nn.functional.conv
    convolve = module._conv_nd

    def with_cast(x: Value, weight: Value, bias: Value = None, *arguments: Any, **keywords: Any) -> Value:
        narrow = None if bias is None else cast(bias, getattr(paddle, dtype))
        return convolve(x, weight, narrow, *arguments, **keywords)

    return replaced(module, "_conv_nd", with_cast)


def short_call_stacks() -> contextlib.AbstractContextManager[None]:
    """Paddle extracts Python's whole stack for each op, and leaks it. Inside, it gets one shared line."""
    builder = threading.get_ident()
    extract = traceback.extract_stack

    def innermost_outside_paddle(f: Any = None, limit: int | None = None) -> traceback.StackSummary:
        frame = f or sys._getframe(1)
        if f or limit or threading.get_ident() != builder:
            return extract(frame, limit)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("paddle."):
            frame = frame.f_back
        return _stack_of(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)

    return replaced(traceback, "extract_stack", innermost_outside_paddle)


@functools.cache
def _stack_of(file: str, line: int, function: str) -> traceback.StackSummary:
    return traceback.StackSummary.from_list([(file, line, function, None)])


@contextlib.contextmanager
def fresh_names() -> Iterator[None]:
    """Variables get the names that they would in a new process. `create_parameter` has a count of its own."""
    counter = paddle.base.unique_name.UniqueNameGenerator()
    with (
        paddle.utils.unique_name.guard(),
        replaced(framework.default_main_program(), "_name_generator", counter),
    ):
        yield


def separate(program: Program) -> None:
    """A Layer that is called in two programs carries its variables over. Give each program its own."""
    own = {op.id(): op for op in walk(program.global_block())}
    guests = [op for each in variables(program).values() for op in users(each) if op.id() not in own]
    for op in (*own.values(), *guests):
        for slot in op.operands():
            value = slot.source()
            source = value.get_defining_op() if value.initialized() else None
            if source is None or (source.id() in own) == (op.id() in own):
                continue
            home = outermost(op).get_parent_block().program
            is_variable = source.name() in VARIABLES and value.persistable
            name = value.name if is_variable else "a value of another program"
            twin = variables(home).get(name)
            if twin is None:
                twin = declare_variable(home, name, value.shape, value.dtype)
            # This comes before the refusal, because Paddle aborts when it frees a value that is still in use.
            slot.set_source(twin)
            if not is_variable:
                twin.persistable = False
                raise PassError(f"{op.name()} reads {name}; compute that in this one too")


def paddles_own(name: str) -> Callable[..., Any]:
    """A function of Paddle's for saving and loading, as it is without `passes.patches`."""
    return getattr(paddle.static.pir_io, name)


def give_name(value: Value, name: str) -> None:
    ops.set_persistable_value(value, name)


def update_loss_scale(overflow: Value, scale: Value, *counters_and_settings: Any) -> Value:
    # On overflow the op would zero its list of gradients, so it gets a dummy.
    dummy = [paddle.zeros([1], "float32")]
    return ops.update_loss_scaling_(dummy, overflow, scale, *counters_and_settings, False)[1]


def run_the_rest_only_if(condition: Value) -> int:
    """Move every op behind the one that computes `condition` into a branch. Returns their number."""
    block = condition.block.ops
    rest = [op for op in block[block.index(condition.get_defining_op()) + 1 :] if op.name() not in VARIABLES]
    if rest:
        branch = core.pir.build_if_op(condition)
        for side in (branch.true_block(), branch.false_block()):
            with side:
                core.pir.cf_yield([])
        end = branch.true_block().ops[-1]
        for op in rest:
            op.move_before(end)
    return len(rest)


def data_at(place: Any, name: str, shape: Sequence[int], dtype: Any) -> Value:
    """A feed or a variable that is promised to be on `place`, so the executor neither checks nor moves it."""
    known = core.Place()
    known.set_place(place)
    return ops.data(name, list(shape), dtype, known)


def host_data(name: str, shape: Sequence[int], dtype: Any) -> Value:
    """A feed that stays on the host, wherever the program runs."""
    return data_at(paddle.CPUPlace(), name, shape, dtype)


def create_variable(
    program: Program, startup: Program, name: str, initial: Value, place: Any = None
) -> Value:
    """A persistent variable of `program`. Its initial value is built under `appending_to(startup)`."""
    with appending_to(startup):
        initial.persistable = True
        give_name(initial, name)
    return declare_variable(program, name, initial.shape, initial.dtype, place)


def stores(program: Program) -> dict[str, Operation]:
    """The ops that put a value into the scope, by the variable's name."""
    return {op.attrs()[STORES[op.name()]]: op for op in program.global_block().ops if op.name() in STORES}


def start_from_feed(store: Operation, feed: str) -> None:
    """Let a startup program's `store` keep what is fed. If the ranks take rank 0's value, they still do."""
    old = store.operand_source(0)
    if producer(old) == "broadcast":
        old = old.get_defining_op().operand_source(0)
    with inserting_before(old.get_defining_op()):
        new = paddle.assign(paddle.static.data(feed, old.shape, old.dtype))
    new.persistable = old.persistable
    old.persistable = False
    old.replace_all_uses_with(new)


def remove_from_startup(startup: Program, name: str) -> None:
    """Stop `startup` from creating the variable `name`."""
    store = stores(startup).get(name)
    if store is not None:
        erase([store])


@functools.cache
def _erased_ops() -> Program:
    return paddle.pir.Program()


def erase(doomed: Iterable[Operation], spare: Iterable[Value] = ()) -> None:
    """Remove the ops, and then whatever only they used, but for variables, feeds, in-place ops and `spare`.

    Callers may still hold their results (`minimize` returns the gradients), and touching a freed value
    crashes the interpreter. So the ops are unlinked and parked in a program that never runs.
    """
    pending = {op.id(): op for op in doomed}
    spared = {value.get_defining_op().id() for value in spare}
    while pending:
        unused = [op for op in pending.values() if all(result.use_empty() for result in op.results())]
        if not unused:
            raise ValueError(f"{next(iter(pending.values())).name()} is still in use")
        for op in unused:
            sources = [value.get_defining_op() for value in op.operands_source() if value.initialized()]
            for slot in op.operands():
                slot.set_source(paddle.pir.fake_value())
            _erased_ops().global_block().move_op_to_block_end(op)
            del pending[op.id()]
            pending.update({op.id(): op for op in sources if op and _is_dead(op) and op.id() not in spared})


def _is_dead(op: Operation) -> bool:
    has_effect = op.name() in VARIABLES or op.name().endswith("_") or op.num_regions() > 0
    return not has_effect and all(result.use_empty() for result in op.results())


def clone(program: Program) -> tuple[Program, Any]:
    """A copy of `program`, and a mapping whose `look_up` gives the matching value in the copy."""
    mapping = paddle.pir.IrMapping()
    return program.clone(mapping), mapping


def host_tensor(array: np.ndarray) -> Any:
    """A value for `host_data`. It may share the array's memory, which must stay as it is during the run.

    Letting go of a shared array takes Python's lock. On a CPU an executor frees its feeds on a thread of its
    own, and waits for that thread, lock in hand, when it is deleted. So the last few shared arrays are held
    here, to be let go long after that thread has done with them, and small arrays are copied.
    """
    tensor = core.DenseTensor()
    shares = array.nbytes >= _LEAST_SHARED_BYTES
    tensor.set(array, paddle.CPUPlace(), zero_copy=shares)
    if shares:
        _shared.append(tensor)
    return tensor


def is_host(place: Any) -> bool:
    return isinstance(place, paddle.CPUPlace) or (isinstance(place, core.Place) and place.is_cpu_place())


def all_gather(x: Value, ranks: int, ring: int = RING) -> Value:
    return ops.all_gather(x, ring, ranks)


def all_sum(x: Value) -> Value:
    return ops.all_reduce(x, RING, 0)


def broadcast(x: Value) -> Value:
    return ops.broadcast(x, RING, 0)


def reduce_scatter(x: Value, ranks: int) -> Value:
    return ops.reduce_scatter(x, RING, ranks)


def forget_programs(executor: Any) -> None:
    """Free the executor's prepared programs, whose threads and memory are held by a reference cycle."""
    executor._executor_cache._get_cached_program_and_executor_pir_mode.cache_clear()


def scope_tensor(scope: Any, name: str) -> Any:
    """The tensor `name` of `scope`, or None if it is empty. A lazy table is not opened for this."""
    variable = _find_variable(scope, name)
    return variable.get_tensor() if variable and variable.get_tensor()._is_initialized() else None


def tensor_named(scope: Any, name: str) -> Any:
    """The tensor `name` of `scope`, created if it is missing. A lazy table is not opened for this."""
    return (_find_variable(scope, name) or _make_variable(scope, name)).get_tensor()


def any_place() -> Any:
    """For ops that take a place: wherever the executor runs."""
    return core.Place()


def place_of(tensor: Any) -> Any:
    place = tensor._place()
    if place.is_custom_place():
        return paddle.CustomPlace(place.custom_device_type(), place.custom_device_id())
    return paddle.CUDAPlace(place.gpu_device_id()) if place.is_gpu_place() else paddle.CPUPlace()
