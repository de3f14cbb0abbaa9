"""Every change that this package makes to Paddle, for the whole process.

- A lazy table is lent to the programs that know its history, and opened for anyone else: see `lazy.owner`.
  Python reaches a variable through `Executor.run`, a scope's `find_var` and `var`, or a program's state dict.
- Paddle prints the whole program in every run, to find it in the executor's cache. That takes 20 ms for a
  large network. For programs that ask for it, the text is kept until any program is edited, a run walks
  over no list of their ops, and on a CPU a large fed array is shared and not copied.
- Weights that are set on a Layer before the startup program has run become its initial values.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import paddle

from passes import ir
from passes.ir import Program, Value
from passes.lazy import owner, saving
from passes.lazy.table import LazyTable

Own = Callable[..., Any]

# The methods that edit a program. Those that only add ops show in its number of ops.
_EDITING = re.compile(r"_?(set|replace|erase|remove|move|copy|add|update|optimize|rename|prune)(_.*)?|run")
_EDITORS = ("Program", "Block", "Operation", "OpOperand", "Value", "IfOp", "WhileOp", "PassManager")


@dataclass
class _Notes:
    is_fast: bool = False
    on_cloning: list[Callable[[Program, Any], None]] = field(default_factory=list)
    start_values: dict[str, np.ndarray] = field(default_factory=dict)
    startups: dict[str, ref[Program]] = field(default_factory=dict)  # of its parameters, by their names
    # The fields below are found when the program runs, and are valid until `state` changes.
    state: tuple[int, int] | None = None  # its number of ops, and the last edit of any program
    lazy: Sequence[LazyTable] = ()
    variables: frozenset[str] = frozenset()  # those that it reads or sets, except for its lazy tables
    digest: str = ""
    read_only_feeds: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Inputs:
    """What a prepared program gets before each run."""

    feeds: list[tuple[Any, ...]]  # Paddle's own records, each with the name first and `persistable` last
    rate_dtype: str | None  # None if the program has no learning-rate scheduler

    @classmethod
    def of(cls, prepared: Program, records: Sequence[tuple[Any, ...]], fed: Container[str]) -> _Inputs:
        feeds = [record for record in records if record[0] in fed or not record[-1]]
        if not hasattr(prepared, "lr_scheduler"):
            return cls(feeds, None)
        return cls(feeds, ir.dtype_name(prepared.get_parameter_value_by_name(prepared.lr_name).dtype))


_notes: WeakKeyDictionary[Program, _Notes] = WeakKeyDictionary()
_inputs_of: WeakKeyDictionary[Any, _Inputs] = WeakKeyDictionary()
_edits = itertools.count(1)
_last_edit = 0


def speed_up(program: Program) -> None:
    _notes_of(program).is_fast = True


def after_cloning(program: Program, then: Callable[[Program, Any], None]) -> None:
    """Call `then` with each clone of `program` and the clone's mapping, which may be None."""
    _notes_of(program).on_cloning.append(then)


def keep_fetchable(program: Program, replaced: Sequence[tuple[Value, Value]]) -> None:
    """Let a caller who holds the first value of a pair fetch the second, which has taken its place.

    An executor runs a clone of the program, and finds each fetch through the clone's mapping. It would
    silently leave out one that is not there, so an erased value is paired with itself, which is an error.
    """

    def redirect(_: Program, mapping: Any) -> None:
        if not mapping:
            return
        for old, new in replaced:
            mapping.add(old, mapping.look_up(new) if mapping.has(new) else old)

    after_cloning(program, redirect)


@functools.cache
def install() -> None:
    for editor in (getattr(paddle.base.libpaddle.pir, name) for name in _EDITORS):
        for name, member in list(vars(editor).items()):
            if isinstance(member, property) and member.fset:
                setattr(editor, name, member.setter(functools.partial(_editing, member.fset)))
            elif callable(member) and _EDITING.fullmatch(name):
                _wrap(editor, _editing, name)
    _wrap(paddle.static.Executor, _running, "_run_pir_impl")
    _wrap(paddle.base.executor, _cache_key, "_get_strong_program_cache_key_for_new_exe")
    _wrap(paddle.base.core._Scope, _finding, "find_var", "var")
    _wrap(paddle.pir.Program, _cloning, "clone")
    _wrap(paddle.pir.Program, _with_state, "state_dict", "set_state_dict")
    _wrap(paddle.pir.core, _creating, "create_parameter")
    _wrap(paddle.nn.Layer, _setting, "set_state_dict", "set_dict", "load_dict")
    for ours in (saving.save, saving.load, saving.save_inference_model):
        _wrap(paddle.static.io, functools.partial(_saving, ours), f"{ours.__name__}_pir")


def _wrap(holder: Any, around: Own, *names: str) -> None:
    def wrapped(own: Own) -> Own:
        return functools.wraps(own)(lambda *arguments, **keywords: around(own, *arguments, **keywords))

    for name in names:
        setattr(holder, name, wrapped(getattr(holder, name)))


def _notes_of(program: Program) -> _Notes:
    install()
    return _notes.get(program) or _notes.setdefault(program, _Notes())


def _surveyed(program: Program) -> _Notes:
    notes = _notes_of(program)
    count = program.num_ops()
    if not notes.state or notes.state[0] != count:
        ir.separate(program)
        count = program.num_ops()
    state = (count, _last_edit)
    if notes.state != state or notes.is_fast != bool(notes.digest):
        notes.lazy = LazyTable.all_in(program)
        stored = ir.stores(program)
        own = {name for lazy in notes.lazy for name in lazy.names}
        notes.variables = frozenset({*ir.variables(program), *stored} - own - {owner.SHARD})
        if notes.is_fast:
            feeds = [op.result(0) for op in program.global_block().ops if op.name() == "pd_op.data"]
            notes.read_only_feeds = frozenset(feed.name for feed in feeds if not ir.is_overwritten(feed))
            notes.digest = hashlib.sha256(str(program).encode()).hexdigest()
        notes.state = state
    return notes


def _editing(own: Own, *arguments: Any, **keywords: Any) -> Any:
    global _last_edit
    try:
        return own(*arguments, **keywords)
    finally:
        _last_edit = next(_edits)


def _running(own: Own, executor: Any, **call: Any) -> Any:
    program = paddle.static.default_main_program() if call["program"] is None else call["program"]
    if not isinstance(program, paddle.pir.Program):
        return own(executor, **call)
    notes = _surveyed(program)
    scope = call["scope"] or paddle.static.global_scope()
    feed = call["feed"] or {}
    if isinstance(feed, dict):
        shared = notes.read_only_feeds if ir.is_host(executor.place) else ()
        call["feed"] = notes.start_values | {
            name: ir.host_tensor(value) if name in shared and isinstance(value, np.ndarray) else value
            for name, value in feed.items()
        }
        if notes.is_fast and not executor._closed:
            own = _running_quickly
            call.update(program=program, scope=scope)
    if not notes.lazy and not owner.has_business(notes.variables, scope):
        return own(executor, **call)
    with owner.locked(scope):
        owner.open_variables(notes.variables.intersection(owner.table_of), scope)
        with owner.lent(notes.lazy, scope):
            results = own(executor, **call)
        for place, fetch in enumerate(executor._check_fetch_list(call["fetch_list"])):
            name = fetch.name if getattr(fetch, "persistable", False) and fetch.has_name else fetch
            if isinstance(name, str) and any(name in lazy.lagging for lazy in notes.lazy):
                tensor = scope.find_var(name).get_tensor()
                results[place] = np.array(tensor) if call["return_numpy"] else tensor._copy(executor.place)
    return results


def _running_quickly(executor: Any, program: Program, feed: dict[str, Any], scope: Any, **call: Any) -> Any:
    """What Paddle does in a run, less its walks over all of the program's ops and variables."""
    fetches = executor._check_fetch_list(call["fetch_list"])
    names = call["feed_var_name"], call["fetch_var_name"]
    prepared, runner, inputs = executor._executor_cache.get_pir_program_and_executor(
        program, feed, fetches, *names, executor.place, scope, executor.plan
    )
    if runner not in _inputs_of:
        _inputs_of[runner] = _Inputs.of(prepared, inputs, feed)
    known = _inputs_of[runner]
    executor._pir_feed_data(prepared, feed, scope, known.feeds)
    if known.rate_dtype:
        rate = ir.tensor_named(scope, prepared.lr_name)
        value = np.full(rate.shape(), prepared.lr_scheduler(), known.rate_dtype)
        rate._copy_from(ir.host_tensor(value), executor.place)
    return runner.run(list(feed), call["return_numpy"], executor.enable_job_schedule_profiler)


def _cache_key(own: Own, program: Program, scope: Any, feed: Any, fetch_list: Any) -> str:
    if program not in _notes or not _notes[program].is_fast:
        return own(program, scope, feed, fetch_list)
    names = paddle.base.executor._get_program_cache_key(feed, fetch_list)
    return f"{_notes[program].digest} {scope.raw_address()} {names}"


def _finding(own: Own, scope: Any, name: str) -> Any:
    if name in owner.table_of or name == owner.SHARD:
        owner.open_variables([name], scope)
    return own(scope, name)


def _with_state(own: Own, program: Program, *arguments: Any, **keywords: Any) -> Any:
    given = (each for each in (*arguments, *keywords.values()) if hasattr(each, "find_var"))
    owner.open_variables(ir.variables(program), next(given, paddle.static.global_scope()))
    state = own(program, *arguments, **keywords)
    for name in owner.table_of.keys() & (state or {}).keys():  # Shared memory would lag again.
        state[name] = state[name]._copy(ir.place_of(state[name]))
    return state


def _cloning(own: Own, program: Program, *arguments: Any, **keywords: Any) -> Program:
    twin = own(program, *arguments, **keywords)
    notes = _notes.get(program) or _Notes()
    _notes_of(twin).start_values = dict(notes.start_values)
    for then in notes.on_cloning:
        then(twin, next((each for each in arguments if isinstance(each, paddle.pir.IrMapping)), None))
    return twin


def _saving(ours: Own, own: Own, *arguments: Any, **keywords: Any) -> Any:
    program = arguments[0] if isinstance(arguments[0], paddle.pir.Program) else keywords.get("program")
    names = ir.variables(program or paddle.static.default_main_program())
    is_ours = any(name.endswith(("@last_step", owner.SHARD)) for name in names)
    return (ours if is_ours else own)(*arguments, **keywords)


def _creating(own: Own, *arguments: Any, **keywords: Any) -> Value:
    parameter = own(*arguments, **keywords)
    startups = _notes_of(paddle.static.default_main_program()).startups
    startups[parameter.name] = ref(paddle.static.default_startup_program())
    return parameter


def _setting(own: Own, layer: Any, *arguments: Any, **keywords: Any) -> Any:
    """Paddle sets the scope alone, and the startup program would then overwrite that without a word."""
    missing, unexpected = own(layer, *arguments, **keywords)
    if not paddle.framework.in_pir_mode():
        return missing, unexpected
    scope = paddle.static.global_scope()
    stores_of = functools.cache(ir.stores)
    for key, value in layer.state_dict().items():
        startup = _startup_of(value)
        notes = _notes_of(startup)
        stores = stores_of(startup)
        if notes.state is None and value.name in stores and not {key, value.name} & set(missing):
            feed = f"start@{value.name}"
            if feed not in notes.start_values:
                ir.start_from_feed(stores[value.name], feed)
            notes.start_values[feed] = np.array(scope.find_var(value.name).get_tensor())
    return missing, unexpected


def _startup_of(parameter: Value) -> Program:
    startup = None
    if not ir.is_eager(parameter):
        program = parameter.get_defining_op().get_parent_block().program
        if program is not None and parameter.name in _notes_of(program).startups:
            startup = _notes_of(program).startups[parameter.name]()
    return paddle.static.default_startup_program() if startup is None else startup
