"""The record of a lazy table, and the ops that bring its rows up to date as they are read."""

from __future__ import annotations

import json
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import paddle

from passes import ir, optimizers, rows
from passes.errors import PassError
from passes.ir import Program, Value
from passes.lazy.history import History, variable_names

_RECORD = "lazy_table"


def knows_history(op: ir.Operation) -> bool:
    return op.has_attr(_RECORD)


@dataclass(frozen=True)
class LazyTable:
    """A program stores this record as the name of a value, because Paddle saves no attribute of ours."""

    name: str
    optimizer: str
    axis: int
    shape: tuple[int, int]
    ring: tuple[int, int]  # the shape of the history's products
    tables: tuple[str, ...]  # the true weights, which may be master weights, and then the state
    dtypes: tuple[str, ...]  # of `name`, and then of each of `tables`

    @classmethod
    def all_in(cls, program: Program) -> list[LazyTable]:
        """The tables that `program` reads and writes through their history alone."""
        found = []
        for lazy in _records(program):
            users = lazy._users(program)
            late = [op for op in users if not knows_history(op) and not ir.kind(op).startswith("shape")]
            if not any(map(knows_history, users)):  # The program was loaded from a file.
                lazy.vouch_for(program)
            elif late and any(knows_history(op) and op.name().endswith("_") for op in users):
                raise PassError(
                    f"{late[0].name()} was added after the lazy pass, and would see rows of {lazy.name} "
                    "that are out of date; add it before the pass, or in a program of its own"
                )
            elif late:
                continue
            found.append(lazy)
        return found

    @property
    def law(self) -> type[optimizers.Optimizer]:
        return optimizers.by_name()[self.optimizer]

    @property
    def lagging(self) -> dict[str, str]:
        """The dtype of each variable whose rows lag behind."""
        return dict(zip((self.name, *self.tables), self.dtypes, strict=True))

    @property
    def names(self) -> list[str]:
        return [*self.lagging, *variable_names(self.name).values()]

    def blank_history(self) -> dict[str, np.ndarray]:
        """The values of a history in which every row is up to date."""
        ring = np.tile(self.law.identity(self.ring[1]), (self.ring[0], 1))
        last_step = np.zeros(self.shape[self.axis], np.int32)
        steps = np.zeros(1, np.int64)
        arrays = (last_step, ring, steps)
        return dict(zip(variable_names(self.name).values(), arrays, strict=True))

    def start_history(self, startup: Program) -> None:
        with ir.appending_to(startup):
            ring = paddle.tile(ir.constant(self.law.identity(self.ring[1])), [self.ring[0], 1])
            last_step = paddle.full([self.shape[self.axis]], 0, "int32")
            steps = paddle.full([1], 0, "int64")
            values = (last_step, ring, steps)
            for name, value in zip(variable_names(self.name).values(), values, strict=True):
                value.persistable = True
                ir.give_name(value, name)

    def vouch_for(self, program: Program) -> None:
        """Record that every op of `program` which uses these variables respects the history."""
        for op in self._users(program):
            op.set_bool_attr(_RECORD, True)
        records = _records(program)
        if self not in records:
            ir.erase(op for lazy, op in records.items() if lazy.name == self.name)
            with ir.inserting_before(program.global_block().ops[0]):
                bearer = ir.ops.full([1], 0, paddle.int32, paddle.CPUPlace())
                ir.give_name(bearer, _RECORD + json.dumps(astuple(self)))

    def _users(self, program: Program) -> list[ir.Operation]:
        """A Layer that is called in another program has users there too."""
        held = [value for name, value in ir.variables(program).items() if name in self.lagging]
        ids = {op.id() for value in held for op in ir.users(value)}
        return [op for op in ir.walk(program.global_block()) if op.id() in ids]


def _records(program: Program) -> dict[LazyTable, ir.Operation]:
    found = {}
    for name, op in ir.stores(program).items():
        if name.startswith(_RECORD + "["):
            saved = json.loads(name.removeprefix(_RECORD))
            fields: list[Any] = [tuple(each) if isinstance(each, list) else each for each in saved]
            found[LazyTable(*fields)] = op
    return found


class LazyRows:
    """A lazy table's variables in one program. The methods emit ops at the current insertion point."""

    def __init__(self, lazy: LazyTable, program: Program) -> None:
        self.lazy = lazy
        held = ir.variables(program)

        def declared(name: str, shape: tuple[int, ...], dtype: str) -> Value:
            is_held = name in held and ir.dtype_name(held[name].dtype) == dtype
            return held[name] if is_held else ir.declare_variable(program, name, shape, dtype)

        self.tables = [declared(name, lazy.shape, lazy.lagging[name]) for name in lazy.tables]
        names = variable_names(lazy.name)
        self.history = History(
            last_step=declared(names["last_step"], (lazy.shape[lazy.axis],), "int32"),
            products=declared(names["products"], lazy.ring, "float64"),
            steps=declared(names["steps"], (1,), "int64"),
        )

    def refresh(self, index: Value) -> Value:
        """Store the rows `index`, which must be distinct, as they are now. Returns their weights."""
        current = CurrentRows(self, index)
        for table, values in zip(self.tables, current.take(), strict=True):
            if table.dtype == paddle.bfloat16:
                ir.put_rows(table, index, ir.cast(values, table.dtype))
            else:
                rows.write(table, index, values, self.lazy.axis)
        self.history.mark_current(index)
        return current.weights


class CurrentRows:
    """Reads some rows and catches their weights up, without writing any variable."""

    def __init__(self, table: LazyRows, index: Value) -> None:
        dtype = paddle.float64 if table.tables[0].dtype == paddle.float64 else paddle.float32
        self._law = table.lazy.law
        axis = table.lazy.axis
        self._factors = table.history.factors(index, dtype, axis)
        self._stored = [ir.cast(rows.read(each, index, axis), dtype) for each in table.tables]
        self.weights = self._law.current_weights(self._stored, self._factors)

    def take(self) -> list[Value]:
        """The weights and the state, all caught up. It uses up the stored rows, so call it once."""
        return [self.weights, *self._law.current_state(self._stored, self._factors)]
