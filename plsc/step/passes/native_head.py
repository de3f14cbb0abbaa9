"""The head's built-in parts replaced by native operators.

    before: sampler ops, gather -> [catch up] -> softmax ops -> margin -> backward ops ... row update
    fused:  plsc_sample, plsc_softmax(table) -> margin ... plsc_update(table)
    apart:  plsc_sample, plsc_softmax(table) -> margin -> plsc_by_rows ... plsc_apply(table)
    else:   plsc_sample, gather -> plsc_softmax(rows) -> margin -> plsc_by_rows ... any update

The fused route never holds the centres' gradient. The overflow check sees and unscales the [2, batch] factor
of it instead: the rest of the product is cosines and unit vectors, which are finite whenever the loss is.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import paddle

from passes import ir
from passes.ir import Operation, Value
from passes.lazy.history import History
from passes.report import Census, Report
from passes.rewrites import sparse_momentum
from plsc import device
from plsc.head.graph import HeadGraph
from plsc.head.store import CenterStore
from plsc.step.passes.draft import Draft


def use_native_parts(draft: Draft) -> Iterator[Report]:
    for head, plan, store in draft.laid_out_heads():
        census = Census(draft.program)
        options = head.options
        arguments = {
            "features": head.features,
            "target": head.target,
            "correction": head.correction,
            "sub_centers": options.sub_centers,
            "scale": options.scale,
            "threshold": options.interclass_filtering_threshold,
            "normalize": options.normalize,
            "cache_bytes": draft.plan.machine.cosine_cache_bytes,
            "half_products": plan.products != "float32",
        }
        if plan.native_rows:
            _work_in_the_table(draft, head, store, arguments, "row update" in plan.native)
        elif "softmax" in plan.native:
            _write_gradient_out(head, _sweep(head, {**arguments, "table": head.rows}))
            replaced = head.softmax.statistics, head.by_features, head.by_rows
            ir.erase([value.get_defining_op() for value in replaced])
        if "sampler" in plan.native:
            built_in = (head.sample.index, head.sample.target)
            for old, new in zip(built_in, _draw(head), strict=True):
                old.replace_all_uses_with(new)
            ir.erase([old.get_defining_op() for old in built_in])
        if plan.native:
            note = "fused update" if "row update" in plan.native else "separate update"
            yield census.report("native_head_pass", head.table_name, note)


def _sweep(head: HeadGraph, arguments: dict[str, Any]) -> dict[str, Any]:
    """Put the first sweep in. Returns the arguments with what it leaves for the second."""
    with _before(head.softmax.statistics):
        statistics, directions, cache = device.current().call("softmax", **arguments)
    with _before(head.by_features):
        by_features = (directions * head.by_statistics.unsqueeze(2)).sum(0)
    head.softmax.statistics.replace_all_uses_with(statistics)
    head.by_features.replace_all_uses_with(by_features)
    return {**arguments, "statistics": statistics, "cache": cache}


def _write_gradient_out(head: HeadGraph, upstream: dict[str, Any]) -> None:
    with _before(head.by_rows):
        (by_rows,) = device.current().call("by_rows", **upstream, by_statistics=head.by_statistics)
    by_rows.set_type(head.by_rows.type())
    head.by_rows.replace_all_uses_with(by_rows)


def _work_in_the_table(
    draft: Draft, head: HeadGraph, store: CenterStore, arguments: dict[str, Any], fused: bool
) -> None:
    variables = ir.variables(draft.program)
    order = ir.positions(draft.program)
    rule = draft.rules[head.table_name]
    lazy = {key: variables[name] for key, name in store.history.items()}
    centers, *state = [variables[name] for name in store.tables.values()]
    # The operands that `softmax`, `update` and `apply` share.
    table = {
        "table": centers,
        "first": state[0] if state else None,
        "second": state[1] if len(state) > 1 else None,
        "last_step": lazy.get("last_step"),
        "products": lazy.get("products"),
    }
    by_class = [table[name] for name in ("table", "first", "second", "last_step")]
    built_in_users = [op for value in by_class if value is not None for op in ir.users(value)]
    writes = [op for op in built_in_users if ir.kind(op) in ("scatter_", "sparse_momentum")]
    writes.sort(key=lambda op: order[op.id()])
    every_row = ir.kind(writes[-1]) == "sparse_momentum"
    upstream = _sweep(head, {**arguments, **table, "index": head.sample.index})
    if fused:
        operator = "update"
        given = {**upstream, "by_statistics": _check_the_factor(head)}
    else:
        _write_gradient_out(head, upstream)
        operator = "apply"
        if every_row:
            rows = sparse_momentum.gradient_of(writes[-1])
            given = {**table, "index": rows.index, "gradient": rows.rows}
        else:
            gradient = _gradient(built_in_users, order)
            given = {**table, "index": writes[-1].operand_source(1), "gradient": gradient}
    rounding = head.rounding_key()
    with ir.inserting_before(writes[0]):
        device.current().call(
            operator,
            **given,
            steps=lazy.get("steps"),
            stale=History(**lazy).sweep_rows() if lazy else None,
            kind=rule.kind,
            lr=rule.lr,
            keep=rule.keep,
            l2=rule.l2,
            nesterov=rule.nesterov,
            beta1=rule.beta1,
            beta2=rule.beta2,
            epsilon=rule.epsilon,
            decay=rule.decay,
            first_power=rule.first_power,
            second_power=rule.second_power,
            stream=rounding.stream,
            step=rounding.step,
            every_row=every_row,
        )
    with ir.inserting_before(writes[-1]):
        rule.count_step()
    ir.erase(_with_descendants(built_in_users))


def _gradient(built_in_users: list[Operation], order: dict[int, int]) -> Value:
    """The rows' gradient as the built-in optimizer gets it, but for L2 decay."""
    built_in = _with_descendants(built_in_users)
    optimizer = max(filter(ir.is_optimizer, built_in), key=lambda op: order[op.id()])
    gradient = ir.operand(optimizer, "grad")
    if gradient.get_defining_op() in built_in:
        return gradient.get_defining_op().operand_source(0)
    return gradient


def _draw(head: HeadGraph) -> list[Value]:
    """With side streams, the labels' exchange has the forward pass's first half, and sampling its second."""
    sample = head.sample
    here = device.current()

    def call_sampler(aside: bool) -> list[Value]:
        return here.call(
            "sample",
            labels=sample.labels,
            step=sample.key.step,
            first_class=sample.classes.start,
            classes=len(sample.classes),
            quota=sample.quota,
            stream=sample.key.stream,
            aside=aside,
        )

    ops = sample.index.block.ops
    start = ops.index(sample.index.get_defining_op())
    end = ops.index(head.own_features.get_defining_op())
    if not here.side_streams or end <= start:
        with _before(sample.index):
            return call_sampler(aside=False)
    if ir.producer(sample.labels) == "all_gather":
        here.move_aside([sample.labels.get_defining_op()])
    products = [op for op in ops[start:end] if ir.kind(op) in ("conv2d", "matmul")] or ops[start:end]
    with ir.inserting_before(products[len(products) // 2]):
        index, target = call_sampler(aside=True)
    with ir.inserting_before(ops[end]):
        return here.call("join", index=index, target=target, labels=sample.labels, step=sample.key.step)


def _check_the_factor(head: HeadGraph) -> Value:
    """Put the gradient's factor in its place in the overflow check. Returns the factor, unscaled."""
    rows = head.by_rows
    combine = ir.users(rows)[0]
    while combine.name() != "builtin.combine":
        rows = combine.result(0)  # a copy that the AMP pass made
        combine = ir.users(rows)[0]
    place = next(i for i, element in enumerate(combine.operands_source()) if element.is_same(rows))
    with ir.inserting_before(combine):
        factor = paddle.assign(head.by_statistics)
    combine.operand(place).set_source(factor)
    (check,) = ir.users(combine.result(0))
    (split,) = ir.users(check.result(0))
    for vector in (combine.result(0), check.result(0)):
        ir.set_vector_type(vector, combine.operands_source())
    split.result(place).set_type(factor.type())
    return split.result(place)


def _before(value: Value) -> Any:
    return ir.inserting_before(value.get_defining_op())


def _with_descendants(ops: Iterable[Operation]) -> list[Operation]:
    found = {}
    pending = list(ops)
    while pending:
        op = pending.pop()
        if op.id() not in found:
            found[op.id()] = op
            pending += [user for result in op.results() for user in ir.users(result)]
    return list(found.values())
