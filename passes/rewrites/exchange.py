"""Ranks that sum a table's gradient exchange only the rows that they looked up.

before: gather_grad -> all_reduce -> ...
after:  merge repeats -> all_gather(index, rows) -> merge repeats -> gather_grad -> ...
"""

from __future__ import annotations

import paddle

from passes import ir, rows
from passes.errors import PassError
from passes.ir import Operation, Program, Value, ops
from passes.matching.repeats import Merge
from passes.matching.row_gradient import DenseGradient, RowGradient
from passes.matching.table import Lookup, Table
from passes.report import Report
from passes.rewrites.runner import run_pass

_SUM = 0


def exchange_rows_pass(program: Program, weight_name: str, unique_indices: bool) -> list[Report]:
    """Returns no report if the ranks do not sum this table's gradient."""
    if _reduction(Table.find(program, weight_name)) is None:
        return []
    return [
        run_pass("exchange_rows_pass", lambda table, _: _rewrite(table, unique_indices), program, weight_name)
    ]


def _reduction(table: Table) -> Operation | None:
    """The first all-reduce of something table-sized that comes from a lookup's gradient."""
    pending = [op for op in table.readers() if Lookup.match(op, gradient=True)]
    order = ir.positions(table.program)
    while pending:
        op = min(pending, key=lambda op: order[op.id()])
        pending.remove(op)
        if ir.kind(op).rstrip("_") in ("all_reduce", "c_allreduce_sum"):
            return op
        for result in op.results():
            if not result.initialized():
                continue
            if result.is_dense_tensor_type() and result.shape != table.value.shape:
                continue
            for user in ir.users(result):
                splits_a_tensor = ir.kind(user) == "split" and user.name() != "builtin.split"
                if user not in pending and not splits_a_tensor:
                    pending.append(user)
    return None


def _rewrite(table: Table, unique_indices: bool) -> None:
    op = _reduction(table)
    assert op is not None
    dense = op.operand_source(0)
    summed = op.result(0)
    order = ir.positions(table.program)
    if op.attrs().get("reduce_type", _SUM) != _SUM:
        raise PassError(f"{op.name()} does not sum the gradient of {table.name}; sum it, and then divide")
    if op.name().endswith("_"):
        for user in ir.users(dense):
            for slot in user.operands():
                if order[user.id()] > order[op.id()] and slot.source().is_same(dense):
                    slot.set_source(summed)
    gradient = DenseGradient.reaching(table, op, dense).to_rows(unique_indices)
    with ir.inserting_before(op):
        index, values = _of_all_ranks(gradient, table, op.attrs()["ring_id"])
        whole = ops.gather_grad(table.value, index, values, gradient.axis)
    whole.set_type(summed.type())
    summed.replace_all_uses_with(whole)
    ir.erase([op])


def _of_all_ranks(gradient: RowGradient, table: Table, ring: int) -> tuple[Value, Value]:
    """Ranks look up different numbers of rows, so each pads its own beyond the most that any has."""
    distributed = paddle.distributed
    axis = gradient.axis
    ranks = distributed.get_world_size() if ring == ir.RING else distributed.get_group(ring).nranks
    index = ir.cast(gradient.index, paddle.int64)
    num_rows = table.value.shape[axis]
    # The length is counted, because a shape is on the host, where a GPU's collective cannot read it.
    own = paddle.concat([paddle.ones_like(index), paddle.zeros([1], "int64")]).sum(keepdim=True)
    missing = ir.all_gather(own, ranks, ring).max() - own.reshape([]) + 1
    shape = list(gradient.rows.shape)
    shape[axis] = missing
    values = paddle.concat([gradient.rows, paddle.zeros(shape, gradient.rows.dtype)], axis)
    values = ir.all_gather(paddle.transpose(values, [1, 0]) if axis else values, ranks, ring)
    index = ir.all_gather(paddle.concat([index, paddle.full([missing], -1, "int64")]), ranks, ring)
    ir.set_shape(index, [-1])
    ir.set_shape(values, [-1, table.value.shape[1 - axis]])
    real = paddle.nonzero(index >= 0).reshape([-1])
    merge = Merge.build(f"{table.name} of all ranks", [rows.read(index, real, 0)], num_rows, wraps=False)
    total = merge.summed(rows.read(values, real, 0), 0)
    return merge.distinct, paddle.transpose(total, [1, 0]) if axis else total
