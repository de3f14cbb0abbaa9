"""How the centres and their optimizer state are made and kept.

    before: gather(table) ... scatter_(table, rows)                      all float32
    after:  cast(gather(table)) ... index_put_(table, rounded(rows))     the table in bfloat16

A step moves a centre by far less than bfloat16 resolves, so rounding to nearest would lose it. Rounding up
or down at random keeps it on average.
"""

from collections.abc import Iterator

import paddle

from passes import ir
from passes.ir import Operation, Program, Value
from passes.report import Census, Report
from plsc import device
from plsc.distributed import hashing
from plsc.distributed.hashing import integer
from plsc.head import start_values
from plsc.head.graph import HeadGraph
from plsc.head.store import CenterStore
from plsc.kernels import operators
from plsc.step.passes.draft import Draft


def replace_start_values(draft: Draft) -> list[Report]:
    """Make the tables in their stored dtype from the start; natively, on all threads and in huge pages."""
    for head, plan, store in draft.laid_out_heads():
        options = head.options
        classes = head.classes
        native = "initial values" in plan.native
        dtype = getattr(paddle, options.center_dtype)
        shape = [len(classes), options.width]
        if not native and dtype == paddle.float32:
            continue
        for table, name in store.tables.items():
            keeper = ir.stores(draft.startup)[name]
            old = keeper.operand_source(0)
            start = 0 if table == "centers" else ir.literal(old) or 0  # Adagrad's sums may start above 0
            with ir.inserting_before(keeper):
                if native and not start:
                    value = paddle.empty(shape, dtype)
                    key = integer(start_values.start_key(options.seed)) if table == "centers" else None
                    device.current().call("start_values", table=value, key=key, first_class=classes.start)
                elif table == "centers":
                    value = start_values.start_values(classes, options.width, options.seed, dtype)
                else:
                    value = paddle.full(shape, start, dtype)
            value.persistable = True
            keeper.operand(0).set_source(value)
            ir.erase([old.get_defining_op(), *ir.users(old)])
    return []


def store_in_bfloat16(draft: Draft) -> Iterator[Report]:
    """Run this after the row passes, when only gathers, scatters and native operators touch the tables."""
    for head, _, store in draft.laid_out_heads():
        if head.options.center_dtype == "bfloat16":
            yield _narrow(draft.program, head, store)


def _narrow(program: Program, head: HeadGraph, store: CenterStore) -> Report:
    census = Census(program)
    writes = 0
    for number, name in enumerate(store.tables.values()):
        wide = ir.variables(program)[name]
        narrow = ir.declare_variable(program, name, wide.shape, paddle.bfloat16)
        if wide.is_same(head.table):
            wide.set_type(narrow.type())
            ir.erase([narrow.get_defining_op()])
            narrow = wide
        else:
            wide.replace_all_uses_with(narrow)
            ir.erase([wide.get_defining_op()])
        for op in ir.users(narrow):
            if ir.kind(op) == "gather":
                _widen_result(op, narrow)
            elif ir.kind(op) == "scatter_":
                writes += 1
                with ir.inserting_before(op):
                    key = hashing.hashed(head.rounding_key().value(), integer(writes))
                    _, index, rows = op.operands_source()
                    op.result(0).replace_all_uses_with(ir.put_rows(narrow, index, rounded(rows, index, key)))
                ir.erase([op])
            elif operators.name_of(op) in ("update", "apply"):
                op.result(number).set_type(narrow.type())
    return census.report("bfloat16_centers_pass", head.table_name, "2 bytes a number, rounded at random")


def _widen_result(gather: Operation, table: Value) -> None:
    with ir.inserting_before(gather):
        rows = paddle.gather(table, gather.operand_source(1)).astype("float32")
    gather.result(0).replace_all_uses_with(rows)
    ir.erase([gather])


def rounded(rows: Value, index: Value, key: Value) -> Value:
    """Round each element up or down to bfloat16, with the probabilities that keep its mean."""

    def uniform(numbers: Value) -> Value:
        return hashing.shift_right(hashing.hashed(key, numbers), 48).astype("float32") / 2**16

    columns = paddle.arange(rows.shape[1], dtype="int64")
    noise = uniform(index * integer(2) + integer(1)).unsqueeze(1) + uniform(columns * integer(2))
    noise = noise - paddle.floor(noise)
    near = rows.astype("bfloat16").astype("float32")
    error = rows - near
    # Neighbours lie 2^-8 to 2^-7 of a number away, so this step always rounds to the next one.
    other = (near + paddle.sign(error) * paddle.abs(near) * (1.25 / 256)).astype("bfloat16").astype("float32")
    return paddle.where(noise * paddle.abs(other - near) < paddle.abs(error), other, near).astype("bfloat16")
