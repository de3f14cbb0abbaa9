"""Turning a table's dense gradient into the gradient of the rows that were looked up.

    before: gather_grad(table, index, rows) -> dense -> unscale -> clip -> optimizer
    after:  merge repeats(index, rows)      -> rows  -> unscale -> clip -> optimizer

Once repeats are merged, the rows are exactly the dense gradient without its zero rows. So every op that
keeps a zero at zero gives the same numbers on them, and stays where it is, with a smaller shape.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import paddle

from passes import ir
from passes.errors import PassError
from passes.ir import Operation, Value, ops
from passes.matching.repeats import Merge, is_merged
from passes.matching.table import Lookup, Table
from passes.rows import flat_index, without_padding

LOSS_SCALING = ("check_finite_and_unscale_", "update_loss_scaling_")


@dataclass(frozen=True)
class RowGradient:
    """`rows` is laid out like the table, with `index` along `axis`. The index has no repeats."""

    index: Value
    rows: Value
    axis: int


@dataclass
class DenseGradient:
    """The path from the lookups' gradient ops to the optimizer."""

    table: Table
    final_user: Operation  # the op that takes `end`: the optimizer, or the list to which the decay is added
    end: Value  # the gradient as the optimizer gets it, but for L2 decay
    decay: float = 0.0  # of an L2 regulariser written as ops
    start: Value = None  # the sum over the lookups
    sources: list[Lookup] = field(default_factory=list)
    derived: list[Value] = field(default_factory=list)  # every table-sized value computed from `start`
    loss_scaling: list[Operation] = field(default_factory=list)

    @classmethod
    def trace(cls, table: Table, update: Operation) -> DenseGradient:
        """Find the gradient, or refuse if anything needs it dense. Changes nothing."""
        end, decay = _without_decay(table, update)
        grad = ir.operand(update, "grad")
        user = update if grad.is_same(end) else grad.get_defining_op().operand_source(0).get_defining_op()
        return cls.reaching(table, user, end, decay)

    @classmethod
    def reaching(cls, table: Table, user: Operation, end: Value, decay: float = 0.0) -> DenseGradient:
        """Like `trace`, but follow the gradient only as far as the op `user`, which takes it as `end`."""
        gradient = cls(table, user, end, decay)
        gradient.start = gradient.end
        while (earlier := _earlier(gradient.start)) is not None:
            gradient.start = earlier
        gradient._find_sources(gradient.start)
        if len({source.axis for source in gradient.sources}) > 1:
            raise PassError(f"{table.name} is looked up along both of its axes")
        gradient._follow(gradient.start)
        return gradient

    def to_rows(self, unique_indices: bool) -> RowGradient:
        """Rewrite the program up to `final_user`, which the caller must then replace or mend."""
        axis = self.sources[0].axis
        first = self.start.get_defining_op()
        with ir.inserting_before(first):
            index, rows = self._joined(unique_indices)
        end = rows if self.end.is_same(self.start) else self.end
        self.start.replace_all_uses_with(rows)
        for value in self.derived:
            ir.set_shape(value, rows.shape)
        for op in self.loss_scaling:
            elements = op.operand_source(0).get_defining_op().operands_source()
            ir.set_vector_type(op.operand_source(0), elements)
            ir.set_vector_type(op.result(0), elements)
        ir.erase([first], spare=[index, rows])
        return RowGradient(index, end, axis)

    def _joined(self, unique_indices: bool) -> tuple[Value, Value]:
        """All lookups' indices and gradients as one of each, without repeats."""
        sources = self.sources
        axis = self.sources[0].axis
        parts = [_rows_of(source, self.table, self.start.dtype) for source in sources]
        paddings = {source.padding_index for source in sources}
        if len(paddings) > 1:
            for at, source in enumerate(sources):
                if source.padding_index is not None:
                    parts[at] = without_padding(parts[at], flat_index(source.index), source.padding_index)
        rows = paddle.concat(parts, axis) if len(parts) > 1 else parts[0]
        if unique_indices or (len(sources) == 1 and is_merged(sources[0].index)):
            index = flat_index(sources[0].index)
            if len(sources) > 1:
                index = paddle.concat([ir.cast(flat_index(each.index), paddle.int64) for each in sources])
            if ir.is_overwritten(index):
                index = ops.assign(index)
            if ir.is_overwritten(rows) or self._would_overwrite(rows):
                rows = ops.assign(rows)
        else:
            wraps = any(ir.kind(source.op) != "embedding_grad" for source in sources)
            indices = [source.index for source in sources]
            merge = Merge.build(self.table.name, indices, self.table.value.shape[axis], wraps)
            index = merge.distinct
            rows = merge.summed(rows, axis)
        padding = sources[0].padding_index
        if len(paddings) == 1 and padding is not None:
            rows = without_padding(rows, index, padding)
        return index, rows

    def densify_last(self, unique_indices: bool) -> None:
        """Work on rows as far as possible, and make the gradient dense only for `final_user`."""
        user = self.final_user
        slot = next(slot for slot in user.operands() if slot.source().is_same(self.end))
        dense_type = self.end.type()
        gradient = self.to_rows(unique_indices)
        with ir.inserting_before(user):
            dense = ops.gather_grad(self.table.value, gradient.index, gradient.rows, gradient.axis)
        dense.set_type(dense_type)
        slot.set_source(dense)

    def _would_overwrite(self, rows: Value) -> bool:
        """Whether unscaling `rows` in place would change a feed, or what another op reads."""
        in_place = self.loss_scaling or any(ir.producer(value).endswith("_") for value in self.derived)
        own = {source.op.id() for source in self.sources}
        return bool(in_place) and (
            ir.producer(rows) == "data" or any(op.id() not in own for op in ir.users(rows))
        )

    def _find_sources(self, value: Value) -> None:
        op = value.get_defining_op()
        if not value.is_same(self.start) and len(value.all_used_ops()) > 1:
            self._refuse_consumer(*value.all_used_ops())
        source = Lookup.match(op, gradient=True)
        if source and self.table.holds(source.source):
            self.sources.append(source)
        elif ir.kind(op) in ("add_n", "add", "cast"):
            for term in _terms(op):
                self._find_sources(term)
        else:
            raise PassError(
                f"the gradient of {self.table.name} comes from {op.name()}, which is not a lookup. "
                "If the table is tied to an output layer or has a penalty in the loss, every row has a "
                "gradient: untie it with a separate weight, penalise only the rows looked up, "
                "or leave it dense"
            )

    def _follow(self, value: Value) -> None:
        for op in ir.users(value):
            if ir.kind(op) == "squared_l2_norm" or (value.is_same(self.end) and op == self.final_user):
                continue
            argument = _zero_preserving_argument(op)
            if ir.kind(op) == "combine":
                results = self._through_loss_scaling(op, value)
            elif argument is not None and argument.is_same(value):
                results = [op.result(0)]
                if results[0].use_empty() and not op.name().endswith("_"):
                    self._refuse_consumer(op)  # An unused result is there to be fetched.
            else:
                self._refuse_consumer(op)
            for result in results:
                self.derived.append(result)
                self._follow(result)

    def _through_loss_scaling(self, combine: Operation, value: Value) -> list[Value]:
        place = next(i for i, element in enumerate(combine.operands_source()) if element.is_same(value))
        results = []
        for op in ir.users(combine.result(0)):
            if ir.kind(op) not in LOSS_SCALING:
                self._refuse_consumer(op)
            self.loss_scaling.append(op)
            for split in ir.users(op.result(0)):
                if split.name() != "builtin.split":
                    self._refuse_consumer(split)
                results.append(split.result(place))
        return results

    def _refuse_consumer(self, *consumers: Operation) -> None:
        names = ", ".join(op.name() for op in consumers)
        raise PassError(
            f"the dense gradient of {self.table.name} has another consumer: {names}; "
            "remove that op, or leave the table dense"
        )


def _terms(op: Operation) -> list[Value]:
    return (op.operand_source(0).get_defining_op() if ir.kind(op) == "add_n" else op).operands_source()


def regulariser(table: Table, update: Operation) -> Operation | None:
    """The `scale` op, if the optimizer's input is `gradient + scale(table, coefficient)`."""
    grad = ir.operand(update, "grad")
    master = ir.operand(update, "master_param")
    terms = _terms(grad.get_defining_op()) if ir.producer(grad) == "add_n" else []
    if len(terms) != 2 or ir.producer(terms[1]) != "scale":
        return None
    scale = terms[1].get_defining_op()
    decayed, coefficient = scale.operands_source()
    of_table = table.holds(decayed) or (master is not None and decayed.is_same(master))
    return scale if of_table and scale.attrs()["bias"] == 0 and ir.literal(coefficient) is not None else None


def before_regulariser(update: Operation) -> tuple[Operation, Value]:
    """The op that takes the lookups' gradient last, and that gradient, whatever the regulariser is."""
    grad = ir.operand(update, "grad")
    terms = _terms(grad.get_defining_op()) if ir.producer(grad) == "add_n" else []
    if len(terms) == 2 and ir.producer(terms[1]) == "scale":
        return grad.get_defining_op().operand_source(0).get_defining_op(), terms[0]
    return update, grad


def _without_decay(table: Table, update: Operation) -> tuple[Value, float]:
    """The optimizer's input less the L2 regulariser, and the regulariser's coefficient."""
    grad = ir.operand(update, "grad")
    if grad is None:
        raise PassError(f"{table.name} is updated by {update.name()}, which is not supported")
    scale = regulariser(table, update)
    if scale is None:
        user, _ = before_regulariser(update)
        if user != update:
            term = ir.producer(user.operand_source(1).get_defining_op().operand_source(0))
            raise PassError(
                f"{table.name} has a regulariser (pd_op.{term}) whose effect on unused rows "
                "cannot be caught up; use L2 decay instead, or leave the table dense"
            )
        return grad, 0.0
    if others := [op.name() for op in ir.users(grad) if op != update]:
        raise PassError(f"the dense gradient of {table.name} has another consumer: {others[0]}")
    order = ir.positions(table.program)
    for op in table.readers():
        if op.name().endswith("_") and order[scale.id()] < order[op.id()] < order[update.id()]:
            raise PassError(f"{op.name()} changes {table.name} between its regulariser and its update")
    return _terms(grad.get_defining_op())[0], ir.literal(scale.operand_source(1)) or 0.0


def _zero_preserving_argument(op: Operation) -> Value | None:
    """The tensor that `op` transforms, if it works alike with and without that tensor's zero rows."""
    name = ir.kind(op).rstrip("_")
    inputs = op.operands_source()
    if name in ("cast", "clip_by_norm") or (name == "scale" and op.attrs()["bias"] == 0):
        return inputs[0]
    if name in ("multiply", "divide") and ir.is_scalar(inputs[1]) and inputs[1].ndim <= 2:
        return inputs[0]
    if name == "multiply" and ir.is_scalar(inputs[0]) and inputs[0].ndim <= 2:
        return inputs[1]
    if name == "clip":
        low = ir.literal(inputs[1])
        high = ir.literal(inputs[2])
        return inputs[0] if low is not None and high is not None and low <= 0 <= high else None
    return None


def _earlier(value: Value) -> Value | None:
    """The dense gradient from which `value` was computed."""
    op = value.get_defining_op()
    if op.name() == "builtin.split" and ir.producer(op.operand_source(0)) in LOSS_SCALING:
        combine = op.operand_source(0).get_defining_op().operand_source(0).get_defining_op()
        return combine.operand_source(value.index())
    return _zero_preserving_argument(op)


def _rows_of(source: Lookup, table: Table, dtype: object) -> Value:
    """One lookup's gradient, with two dimensions."""
    rows = ir.cast(source.op.operand_source(2), dtype)
    shape = list(table.value.shape)
    shape[source.axis] = -1
    return rows if rows.ndim == 2 and source.index.ndim == 1 else paddle.reshape(rows, shape)
