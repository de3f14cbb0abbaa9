"""The head's stock ops replaced by native operators.

    before: sampler ops, gather -> [catch up] -> softmax, margin and backward ops ... row update -> scatter_
    fused:  plsc_sample, plsc_softmax(table), plsc_margin_loss ... plsc_update(table)
    else:   plsc_sample, gather -> plsc_softmax(rows), plsc_margin_loss, plsc_by_rows ... any update

The fused route never holds the centres' gradient. The overflow check sees and unscales the [2, batch] factor
of it instead: the rest of the product is cosines and unit vectors, which are finite whenever the loss is.
"""

from collections.abc import Iterable
from typing import Any

from passes import ir
from passes.history import History
from passes.ir import Operation, Program, Value
from passes.report import Census, Report
from plsc import device
from plsc.head.graph import HeadGraph
from plsc.head.store import CenterStore
from plsc.kernels.build import call
from plsc.step.update import MomentumRule


def native_head_pass(
    program: Program, head: HeadGraph, store: CenterStore, rule: MomentumRule | None
) -> Report:
    """With a `rule`, the update is fused too; the lazy or the sampled pass must then have run."""
    census = Census(program)
    options, variables = head.options, ir.variables(program)
    settings = (
        int(options.sub_centers),
        float(options.scale),
        float(options.interclass_filtering_threshold),
        options.normalize,
        device.current().cosine_cache_bytes,
        _multiplies_in_half(head),
    )
    velocity = variables.get(store.tables.get("momentum", ""))
    history = (
        History(**{field: variables[name] for field, name in store.history.items()})
        if store.history
        else None
    )
    lazy = (history.last_step, history.products) if history else (None, None)
    written = [value for value in (head.table, velocity, lazy[0]) if value is not None]
    stock_users = [op for value in written for op in ir.users(value)]

    source = (head.table, head.sample.index, velocity, *lazy) if rule else (head.rows, None, None, None, None)
    with _before(head.softmax.statistics):
        statistics, directions, cache = call("plsc_softmax", head.features, head.target, *source, *settings)
    with _before(head.by_features):
        by_features = (directions * head.by_statistics.unsqueeze(2)).sum(0)
    replaced = [(head.softmax.statistics, statistics), (head.by_features, by_features)]
    sweep = (head.features, head.target)

    if rule is None:
        with _before(head.by_rows):
            (by_rows,) = call(
                "plsc_by_rows", *sweep, head.rows, statistics, head.by_statistics, cache, *settings
            )
        _replace([*replaced, (head.by_rows, by_rows)])
    else:
        order = ir.positions(program)
        writes = [op for op in stock_users if ir.kind(op) == "scatter_"]
        unscaled = _check_the_factor(head)
        with ir.inserting_before(min(writes, key=lambda op: order[op.id()])):
            sweeping = (history.steps, history.sweep_rows()) if history else (None, None)
            call(
                "plsc_update",
                *(head.table, velocity, *lazy, *sweeping, head.sample.index),
                *(*sweep, statistics, unscaled, cache),
                *(rule.lr, rule.keep, head.rounding_key()),
                *(*settings, rule.mu, rule.l2, rule.nesterov),
            )
        for old, new in replaced:
            old.replace_all_uses_with(new)
        ir.erase(_with_descendants(stock_users))
    _replace_small_parts(head)
    return census.report("native_head_pass", head.table_name, "fused update" if rule else "separate update")


def _multiplies_in_half(head: HeadGraph) -> bool:
    """Cosines fit float16. Unbounded logits need bfloat16, and stay float32 on a card without it."""
    needed = "float16" if head.options.normalize else "bfloat16"
    return head.product_dtype != head.features.dtype and needed in device.current().half_types


def _replace_small_parts(head: HeadGraph) -> None:
    sample, margin, options = head.sample, head.margin, head.options
    with _before(margin.slopes):
        arguments = margin.own, float(options.margin1), float(options.scale)
        losses, slopes = call("plsc_margin_loss", margin.statistics, margin.margins, *arguments)
    _replace([(margin.losses, losses), (margin.slopes, slopes)])
    _replace(list(zip((sample.index, sample.target), _draw_natively(head), strict=True)))


def _draw_natively(head: HeadGraph) -> list[Value]:
    """With side streams, the labels' exchange has the forward pass's first half, and sampling its second."""
    sample, here = head.sample, device.current()
    arguments = sample.labels, sample.key, sample.classes.start, len(sample.classes), sample.quota
    ops = sample.index.block.ops
    start = ops.index(sample.index.get_defining_op())
    end = ops.index(head.own_features.get_defining_op())
    if not here.side_streams or end <= start:
        with _before(sample.index):
            return call("plsc_sample", *arguments, False)
    if ir.producer(sample.labels) == "all_gather":
        here.move_aside([sample.labels.get_defining_op()])
    with ir.inserting_before(ops[(start + end) // 2]):
        drawn = call("plsc_sample", *arguments, True)
    with ir.inserting_before(ops[end]):
        return call("plsc_join", *drawn, sample.labels, sample.key)


def _check_the_factor(head: HeadGraph) -> Value:
    """Put the gradient's factor in its place in the overflow check. Returns the factor, unscaled."""
    rows = head.by_rows
    while (combine := ir.users(rows)[0]).name() != "builtin.combine":
        rows = combine.result(0)  # a copy that the AMP pass made
    place = next(i for i, element in enumerate(combine.operands_source()) if element.is_same(rows))
    with ir.inserting_before(combine):
        factor = ir.ops.assign(head.by_statistics)
    combine.operand(place).set_source(factor)
    (check,) = ir.users(combine.result(0))
    (split,) = ir.users(check.result(0))
    for vector in (combine.result(0), check.result(0)):
        ir.set_vector_type(vector, combine.operands_source())
    split.result(place).set_type(factor.type())
    return split.result(place)


def _before(value: Value) -> Any:
    return ir.inserting_before(value.get_defining_op())


def _replace(pairs: list[tuple[Value, Value]]) -> None:
    for old, new in pairs:
        old.replace_all_uses_with(new)
    ir.erase([old.get_defining_op() for old, _ in pairs])


def _with_descendants(ops: Iterable[Operation]) -> list[Operation]:
    found, pending = {}, list(ops)
    while pending:
        op = pending.pop()
        if op.id() not in found:
            found[op.id()] = op
            pending += [user for result in op.results() for user in ir.users(result)]
    return list(found.values())
