"""`gather_optimization_pass` and `amp_pass` for ProgramDesc programs (Paddle 2, or Paddle 3's OldIrGuard).

    before: gather_grad -> W@GRAD      -> [unscale, clip] -> momentum
    after:  assign      -> W@GRAD@ROWS -> [unscale, clip] -> sparse_momentum

As in a PIR program, the ops between keep a zero at zero, so they stay and get smaller variables. Variables
here are names that ops may write again, so the gradient is followed in program order.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import paddle

from passes import ir
from passes.errors import PassError
from passes.ir import Operation, Program
from passes.matching.table import pick_parameter
from passes.report import Report
from passes.rewrites.sparse_momentum import SETTINGS, SLOWER, refuse_rescaling

_LOSS_SCALING = ("check_finite_and_unscale", "update_loss_scaling")
# These give the dense gradient's numbers only once repeated indices are merged.
_NONLINEAR = ("squared_l2_norm", "clip_by_norm", "clip")
_ROWS = "@ROWS"


def gather_optimization_pass(program: Program, weight_name: str, unique_indices: bool) -> Report:
    name = "gather_optimization_pass"
    block = program.global_block()
    table, update = _find_update(block, weight_name)
    if update.type == "sparse_momentum":
        return Report(name, table, note="nothing to do: the update already works on rows")
    if update.type != "momentum":
        raise PassError(f"{table} is updated by {update.type}; in a ProgramDesc this pass takes momentum")
    refuse_rescaling(update.all_attrs())
    gradient = _Gradient.trace(block, table, update)
    before = _census(block, table)
    index, rows = gradient.to_rows(unique_indices)
    inputs = {slot: update.input(slot) for slot in update.input_names if update.input(slot)}
    outputs = {slot: update.output(slot) for slot in update.output_names if update.output(slot)}
    settings = {key: update.attr(key) for key in SETTINGS if update.has_attr(key)}
    inputs.update(Grad=[rows], Index=[index])
    _insert(update, "sparse_momentum", inputs, outputs, axis=gradient.axis, **settings)
    block._remove_op(block.ops.index(update))
    gradient.tidy()
    advice = f"{SLOWER}; on Paddle 3, call lazy_momentum_pass next, which replaces it"
    return replace(_report(name, block, table, before), note=advice)


def amp_pass(program: Program, weight_name: str, unique_indices: bool) -> Report:
    block = program.global_block()
    table, update = _find_update(block, weight_name)
    gradient = None if update.type == "sparse_momentum" else _Gradient.trace(block, table, update)
    if gradient is None or not any(op.type in _LOSS_SCALING for op in gradient.chain):
        return Report("amp_pass", table, note="nothing to do: no loss-scaling op reads a dense gradient")
    before = _census(block, table)
    index, rows = gradient.to_rows(unique_indices)
    # Gradient ops have no Python builder, so this one is written as a description.
    place = block.ops.index(update)
    dense = block.desc._insert_op(place)
    dense.set_type("gather_grad")
    for slot, name in {"X": table, "Index": index, "Out@GRAD": rows}.items():
        dense.set_input(slot, [name])
    dense.set_output("X@GRAD", update.input("Grad"))
    dense._set_attr("axis", gradient.axis)
    dense._set_attr("op_role", update.attr("op_role"))
    block.ops.insert(place, paddle.base.framework.Operator(block, dense))
    gradient.tidy()
    return _report("amp_pass", block, table, before)


def _find_update(block: Any, weight_name: str) -> tuple[str, Operation]:
    gathered = {_uncast(block, op.input("X")[0]) for op in block.ops if op.type == "gather"}
    table = pick_parameter(weight_name, [each.name for each in block.all_parameters()], gathered.__contains__)
    updates = [op for op in block.ops if "Param" in op.input_names and table in op.input("Param")]
    if len(updates) != 1:
        raise PassError(f"{len(updates)} optimizer ops update {table}; call optimizer.minimize once, first")
    if len(block.var(table).shape) != 2:
        raise PassError(f"{table} has shape {list(block.var(table).shape)}; a table has two dimensions")
    return table, updates[0]


def _uncast(block: Any, name: str) -> str:
    """The variable that `name` is a cast of, or else `name`."""
    for op in reversed(block.ops):
        if op.type == "cast" and op.output("Out") == [name] and not block.var(name).persistable:
            name = op.input("X")[0]
    return name


@dataclass
class _Gradient:
    """One `gather_grad`, the ops between it and the update, and the table-sized variables that they write."""

    block: Any
    table: str
    source: Operation
    update: Operation
    axis: int
    names: list[str]
    chain: list[Operation] = field(default_factory=list)

    @classmethod
    def trace(cls, block: Any, table: str, update: Operation) -> _Gradient:
        """Find the gradient, or refuse if anything needs it dense. Changes nothing."""
        gradient_ops = [op for op in block.ops if op.type.endswith("_grad")]
        sources = [op for op in gradient_ops if table in {_uncast(block, x) for x in op.input_arg_names}]
        if [op.type for op in sources] != ["gather_grad"]:
            found = ", ".join(op.type for op in sources) or "no lookup"
            raise PassError(
                f"the gradient of {table} comes from {found}; a ProgramDesc needs one gather_grad"
            )
        source = sources[0]
        if "Axis" in source.input_names and source.input("Axis"):
            raise PassError("the axis of gather is only known at run time")
        if not block.var(source.input("Index")[0]).shape:
            raise PassError(f"gather takes one row of {table} by a scalar; give it an index of shape [1]")
        gradient = cls(block, table, source, update, source.attr("axis") % 2, list(source.output("X@GRAD")))
        inner_ops = [op for inner in block.program.blocks[1:] for op in inner.ops]
        for op in block.ops[block.ops.index(source) + 1 :] + inner_ops:
            if op is not update and set(gradient.names) & {*op.input_arg_names, *op.output_arg_names}:
                gradient._follow(op)
        if update.input("Grad")[0] not in gradient.names:
            raise PassError(f"{update.type} does not update {table} with the result of gather_grad")
        return gradient

    def _follow(self, op: Operation) -> None:
        dense = [name for name in op.input_arg_names if name in self.names]
        if op.type == "sum":
            writers = [each for each in self.block.ops if set(each.output_arg_names) & set(op.input("X"))]
            others = ", ".join(each.type for each in writers if each not in (op, self.source, *self.chain))
            raise PassError(f"another gradient or a regulariser ({others}) is added to that of {self.table}")
        if op.block is self.block and op.type in _LOSS_SCALING:
            written = [op.output("Out")[op.input("X").index(name)] for name in dense]
        elif op.block is self.block and op.type == "squared_l2_norm":
            written = []
        elif op.block is self.block and self._keeps_zeros(op) and op.input("X") == dense:
            written = op.output("Out")
        else:
            raise PassError(f"the dense gradient of {self.table} has another consumer: {op.type}")
        if any(self.block.var(name).persistable for name in written):
            raise PassError(f"{op.type} keeps the dense gradient of {self.table} in a persistent variable")
        self.chain.append(op)
        self.names += [name for name in written if name not in self.names]

    def _keeps_zeros(self, op: Operation) -> bool:
        if op.type in ("elementwise_mul", "elementwise_div"):
            return all(size == 1 for size in self.block.var(op.input("Y")[0]).shape)
        if op.type == "clip":
            return len(op.input_arg_names) == 1 and op.attr("min") <= 0 <= op.attr("max")
        return op.type in ("cast", "clip_by_norm") or (op.type == "scale" and op.attr("bias") == 0)

    def to_rows(self, unique_indices: bool) -> tuple[str, str]:
        """Rewrite the program up to the update. Returns the names of the index and of the final rows."""
        block = self.block
        index = self.source.input("Index")[0]
        rows = self.source.input("Out@GRAD")[0]
        merges = not unique_indices and any(op.type in _NONLINEAR for op in self.chain)
        shape = list(block.var(rows).shape)
        if merges:
            shape[self.axis] = -1
        for name in self.names:
            block.create_var(name=name + _ROWS, shape=shape, dtype=block.var(name).dtype)
        if not unique_indices and not paddle.__version__.startswith("2."):
            index = self._not_negative(index)
        if merges:
            index = self._merge_repeats(index, rows, self.names[0] + _ROWS)
        else:
            _insert(self.source, "assign", {"X": [rows]}, {"Out": [self.names[0] + _ROWS]})
        block._remove_op(block.ops.index(self.source))
        for op in self.chain:
            for name in self.names:
                op._rename_input(name, name + _ROWS)
                op._rename_output(name, name + _ROWS)
        return index, self.update.input("Grad")[0] + _ROWS

    def _not_negative(self, index: str) -> str:
        """Paddle 3's gather counts negative indices from the end; sparse_momentum ignores them."""
        dtype = self.block.var(index).dtype
        num_rows = self.block.var(self.table).shape[self.axis]
        size = self._temporary("size", dtype)
        wrapped = self._temporary("index", dtype)
        _insert(
            self.source, "fill_constant", {}, {"Out": [size]}, shape=[1], dtype=dtype, str_value=str(num_rows)
        )
        _insert(self.source, "elementwise_mod", {"X": [index], "Y": [size]}, {"Out": [wrapped]})
        return wrapped

    def _merge_repeats(self, index: str, rows: str, merged: str) -> str:
        index_type = self.block.var(index).dtype
        rows_type = self.block.var(rows).dtype
        unique = {slot: [self._temporary(slot, index_type)] for slot in ("Out", "Index", "Indices", "Counts")}
        sized = self._temporary("sized", rows_type)
        zeros = self._temporary("zeros", rows_type)
        _insert(
            self.source,
            "unique",
            {"X": [index]},
            unique,
            return_index=True,
            return_inverse=True,
            is_sorted=True,
            dtype=index_type,
        )
        first = {"X": [rows], "Index": unique["Indices"]}
        _insert(self.source, "index_select", first, {"Out": [sized]}, dim=self.axis)
        _insert(self.source, "fill_any_like", {"X": [sized]}, {"Out": [zeros]}, value=0.0)
        terms = {"X": [zeros], "Index": unique["Index"], "AddValue": [rows]}
        _insert(self.source, "index_add", terms, {"Out": [merged]}, axis=self.axis)
        return unique["Out"][0]

    def _temporary(self, role: str, dtype: Any) -> str:
        # Numbered by the block: the caller's unique_name guard may be a fresh one.
        name = f"{self.table}{_ROWS}.{role}_{len(self.block.vars)}"
        return self.block.create_var(name=name, dtype=dtype).name

    def tidy(self) -> None:
        """Drop the table-sized variables that no op uses any more."""
        used = {name for op in self.block.ops for name in (*op.input_arg_names, *op.output_arg_names)}
        gone = set(self.names) - used
        for name in gone:
            self.block._remove_var(name)
        for op in self.block.ops:
            # Fleet finds each parameter's gradient through this attribute.
            if op.has_attr("op_role_var") and gone & set(op.attr("op_role_var")):
                renamed = [name + _ROWS if name in gone else name for name in op.attr("op_role_var")]
                op._set_attr("op_role_var", renamed)


def _insert(
    neighbour: Operation,
    op_type: str,
    inputs: dict[str, list[str]],
    outputs: dict[str, list[str]],
    **attrs: Any,
) -> Operation:
    """A new op just before `neighbour`, in the same role."""
    block = neighbour.block
    with ir.static_mode():
        op = block._insert_op(
            block.ops.index(neighbour),
            type=op_type,
            inputs={slot: [block.var(name) for name in names] for slot, names in inputs.items()},
            outputs={slot: [block.var(name) for name in names] for slot, names in outputs.items()},
            attrs={**attrs, "op_role": neighbour.attr("op_role")},
        )
    if op_type in ("assign", "index_add", "sparse_momentum") and neighbour.has_attr("op_role_var"):
        op._set_attr("op_role_var", neighbour.attr("op_role_var"))
    return op


def _census(block: Any, table: str) -> tuple[Counter[str], int]:
    """The ops by type, and the bytes of table-sized variables that a step writes."""
    written = [block.var(name) for op in block.ops for name in op.output_arg_names if block.has_var(name)]
    dense = [each for each in written if each.type == block.var(table).type]
    size = sum(ir.size_in_bytes(each) for each in dense if each.shape == block.var(table).shape)
    return Counter(op.type for op in block.ops), size


def _report(name: str, block: Any, table: str, before: tuple[Counter[str], int]) -> Report:
    ops, size = _census(block, table)
    return Report(name, table, dict(before[0] - ops), dict(ops - before[0]), before[1] - size)
