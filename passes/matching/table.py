"""Finding a table, its lookups and its update in a PIR program, by data flow."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from passes import ir, optimizers
from passes.errors import PassError
from passes.ir import Operation, Program, Value

# Operand positions of the table and the index. The gradient ops agree, and take the rows' gradient third.
_LOOKUPS = {"gather": (0, 1), "index_select": (0, 1), "embedding": (1, 0), "gather_nd": (0, 1)}
_LOOKUP_GRADS = {f"{name}_grad": name for name in _LOOKUPS}
_OTHER_LOOKUPS = ("take_along_axis", "index_elementwise_get")
_MARK = "row_update"
_DROPPED = "dropped_variable"
# The mark of a table whose owner has chosen its update.
RESERVED = "reserved"


def dropped_variables(program: Program) -> dict[str, Value]:
    """The optimizer state that passes have made needless, each with its table."""
    ops = ((op, table) for table in ir.variables(program).values() for op in ir.users(table))
    return {op.attrs()[_DROPPED]: table for op, table in ops if op.has_attr(_DROPPED)}


def pick_parameter(weight_name: str, names: Iterable[str], is_looked_up: Callable[[str], bool]) -> str:
    """The parameter called `weight_name`, or else the only table with that in its name."""
    names = sorted(names)
    if not isinstance(weight_name, str):
        raise PassError(f"weight_name must be a string (weight.name), not a {type(weight_name).__name__}")
    if weight_name in names:
        return weight_name
    matches = [name for name in names if weight_name in name]
    if not matches:
        raise PassError(
            f"no parameter matches {weight_name!r}; the program has: {', '.join(names) or 'none'}"
        )
    tables = [name for name in matches if is_looked_up(name)] or matches
    if len(tables) > 1:
        raise PassError(f"{weight_name!r} matches several parameters; name one of: {', '.join(tables)}")
    return tables[0]


@dataclass(frozen=True)
class Lookup:
    """A gather, index_select, embedding or `table[ids]`, or the gradient op of one."""

    op: Operation
    table_slot: int
    index_slot: int

    @classmethod
    def match(cls, op: Operation, gradient: bool = False) -> Lookup | None:
        forward_kind = _LOOKUP_GRADS.get(ir.kind(op), "") if gradient else ir.kind(op)
        slots = _LOOKUPS.get(forward_kind)
        picks_elements = ir.kind(op).startswith("gather_nd") and op.operand_source(1).shape[-1:] != [1]
        return cls(op, *slots) if slots and not picks_elements else None

    @property
    def source(self) -> Value:
        return self.op.operand_source(self.table_slot)

    @property
    def index(self) -> Value:
        return self.op.operand_source(self.index_slot)

    @property
    def padding_index(self) -> int | None:
        padding = self.op.attrs().get("padding_idx", -1)
        return None if padding == -1 else padding

    @property
    def axis(self) -> int:
        given = ir.operand(self.op, "axis")
        axis = self.op.attrs().get("axis", 0) if given is None else ir.literal(given)
        if axis is None:
            raise PassError(f"the axis of {self.op.name()} is only known at run time")
        return int(axis) % 2


@dataclass(frozen=True)
class Table:
    program: Program
    name: str
    value: Value

    @classmethod
    def find(cls, program: Program, weight_name: str) -> Table:
        variables = ir.variables(program)
        names = {parameter.name for parameter in program.global_block().all_parameters()}
        if isinstance(weight_name, str) and weight_name in variables:
            names.add(weight_name)
        name = pick_parameter(
            weight_name, names, lambda name: bool(cls(program, name, variables[name]).lookups())
        )
        table = cls(program, name, variables[name])
        if table.value.ndim != 2:
            raise PassError(f"{name} has shape {table.value.shape}; a table has two dimensions")
        return table

    @property
    def mark(self) -> str | None:
        """The name of the pass that last replaced the table's update."""
        return next((op.attrs()[_MARK] for op in ir.users(self.value) if op.has_attr(_MARK)), None)

    def set_mark(self, pass_name: str, dropped: Iterable[str] = ()) -> None:
        # On the ops that write the table: Paddle refuses to save a parameter op with an attribute of ours.
        for op in ir.users(self.value):
            if op.name().endswith(("_", "sparse_momentum")):
                op.set_str_attr(_MARK, pass_name)
                for name in dropped:
                    op.set_str_attr(_DROPPED, name)

    def holds(self, value: Value) -> bool:
        """Whether `value` is this table, perhaps cast or scaled in place."""
        while ir.producer(value) in ("cast", "multiply_"):
            value = value.get_defining_op().operand_source(0)
        return value.is_same(self.value)

    def readers(self) -> list[Operation]:
        """The ops that use the table, in program order. A cast counts as the ops that use it."""
        found = {}
        pending = [self.value]
        while pending:
            for op in ir.users(pending.pop()):
                if ir.kind(op) in ("cast", "multiply_") and self.holds(op.result(0)):
                    pending.append(op.result(0))
                if ir.kind(op) != "cast" or op.result(0).use_empty():
                    found[op.id()] = op
        order = ir.positions(self.program)
        return sorted(found.values(), key=lambda op: order[op.id()])

    def lookups(self) -> list[Lookup]:
        return [lookup for op in self.readers() if (lookup := Lookup.match(op)) and self.holds(lookup.source)]

    @property
    def is_looked_up(self) -> bool:
        """Whether any op looks up rows, even one that the passes do not support."""
        return any(ir.kind(op) in (*_LOOKUPS, *_OTHER_LOOKUPS) for op in self.readers())

    def update_op(self) -> Operation:
        """The one optimizer op that updates the table."""
        updates = [op for op in self.readers() if ir.is_optimizer(op)]
        if len(updates) != 1:
            used_by = ", ".join(dict.fromkeys(op.name() for op in self.readers())) or "nothing"
            raise PassError(
                f"{len(updates)} optimizer ops update {self.name} (it is used by {used_by}); "
                "the passes need a trainable table and one call of optimizer.minimize before them"
            )
        around = updates[0].get_parent_block().parent_op
        while ir.kind(around) == "if":
            around = around.get_parent_block().parent_op
        if around.name() != "builtin.module":
            raise PassError(f"{updates[0].name()} updates {self.name} inside a loop")
        if any(not result.use_empty() for result in updates[0].results()) and self.mark is None:
            raise PassError(f"another op uses the results of {updates[0].name()}, which updates {self.name}")
        return updates[0]

    def optimizer(self, *names: str, l2: float = 0.0) -> optimizers.Optimizer:
        """The optimizer of `update_op`. A pass that takes only some optimizers gives their `names`."""
        op = self.update_op()
        found = optimizers.of_op(op, l2)
        if found is None:
            advice = f"use {optimizers.class_names()}, or leave the table dense"
        elif names and optimizers.name_of(type(found)) not in names:
            advice = "this pass does not support it, but optimize_table does"
        else:
            return found
        raise PassError(f"{self.name} is updated by {op.name()}; {advice}")
