"""Saving, loading and exporting a program with lazily updated tables, as if no pass had run."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import paddle

from passes import ir
from passes.errors import PassError
from passes.ir import Program, Value
from passes.lazy import history
from passes.lazy.owner import SHARD, catch_up, require_own_shards
from passes.lazy.table import LazyTable
from passes.matching import rerouting
from passes.matching.table import dropped_variables

PathName = str | os.PathLike[str]


def save(program: Program, model_path: PathName, protocol: int = 4, **configs: Any) -> None:
    """Call `paddle.static.save` with up-to-date tables. The files load into the program with or without
    passes.
    """
    catch_up(program)
    scope = paddle.static.global_scope()
    with ir.static_mode():
        if ir.is_program_desc(program):
            return paddle.static.save(program, os.fspath(model_path), protocol, **configs)
        whole = ir.clone(program)[0]
        dropped = dropped_variables(program)
        absent = [name for name in dropped if ir.scope_tensor(scope, name) is None]
        for name, table in dropped.items():
            dtype = "float64" if table.dtype == paddle.float64 else "float32"
            ir.declare_variable(whole, name, table.shape, dtype)
            if name in absent:
                scope.var(name).get_tensor().set(np.zeros(table.shape, dtype), paddle.CPUPlace())
        try:
            return ir.paddles_own("save_pir")(whole, os.fspath(model_path), protocol, **configs)
        finally:
            scope.erase(absent)


def load(program: Program, model_path: PathName, executor: Any = None, var_list: Any = None) -> None:
    """Call `paddle.static.load`. The files may have been saved from the program with or without passes."""
    path = os.fspath(model_path)
    with ir.static_mode():
        if ir.is_program_desc(program):
            return paddle.static.load(program, path, executor, var_list)
        if var_list is not None:
            raise PassError(
                "Paddle 3 ignores var_list; use paddle.static.set_program_state for some variables"
            )
        state = paddle.static.load_program_state(path)
        variables = ir.variables(program)
        wanted = set(variables) - {SHARD}
        ours = {lazy.name: lazy for lazy in LazyTable.all_in(program)}
        require_own_shards(state.get(SHARD) if SHARD in variables else None, path)
        for table in {name.removesuffix("@products") for name in (*state, *variables) if "@products" in name}:
            names = history.variable_names(table)
            ring = state.get(names["products"])
            if ring is None or (ring == ring[0]).all():  # No row lags behind.
                wanted -= set(names.values())
            elif table in variables and (table not in ours or ours[table].ring != ring.shape):
                raise PassError(
                    f"{path} holds rows of {table} that are out of date: load it into the program that saved "
                    "it, and save that with passes.save"
                )
        if missing := sorted(wanted - set(state)):
            raise PassError(f"{path} does not hold {', '.join(missing)}")
        catch_up(program)
        paddle.static.set_program_state(program, {name: state[name] for name in wanted})
    catch_up(program)
    return None


def save_inference_model(
    path_prefix: PathName, feed_vars: Any, fetch_vars: Any, executor: Any, **kwargs: Any
) -> None:
    """Call `paddle.static.save_inference_model`. The saved model has plain lookups in up-to-date tables."""
    with ir.static_mode():
        path = os.fspath(path_prefix)
        program = kwargs.get("program") or paddle.static.default_main_program()
        kwargs["program"] = program
        if ir.is_program_desc(program):
            return paddle.static.save_inference_model(path, feed_vars, fetch_vars, executor, **kwargs)
        catch_up(program)
        plain, twins = ir.clone(program)
        feeds = [twins.look_up(value) for value in _as_list(feed_vars)]
        fetches = [twins.look_up(value) for value in _as_list(fetch_vars)]
        rerouting.restore(plain)
        _refuse_history(fetches)
        kwargs["program"] = plain
        return ir.paddles_own("save_inference_model_pir")(path, feeds, fetches, executor, **kwargs)


def _as_list(given: Any) -> list[Value]:
    return given if isinstance(given, list) else [given]


def _refuse_history(fetches: list[Value]) -> None:
    seen = set()
    pending = list(fetches)
    while pending:
        op = pending.pop().get_defining_op()
        if op.name() in ir.VARIABLES and op.result(0).name.endswith("@last_step"):
            raise PassError(
                f"the model would need {op.result(0).name}: export from a program built without the passes"
            )
        if op.id() not in seen:
            seen.add(op.id())
            pending += [value for value in op.operands_source() if value.initialized()]
