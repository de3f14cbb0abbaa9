"""One native operator for the updates of many parameters, where each op costs a launch.

    before: split the buckets; momentum_ for each parameter, or adamw_
    after:  plsc_many_momentum, or plsc_many_adamw, on whole buckets, for all that have the same settings

Paddle's own `merged_momentum_` cannot run in a PIR program, and with weight decay it merges no launch.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

import paddle

from passes import ir, optimizers
from passes.ir import Operation
from passes.report import Census, Report
from plsc import device
from plsc.step import buckets
from plsc.step.passes.draft import Draft


def merge_updates(draft: Draft) -> Iterator[Report]:
    """Merge only the ops that update a parameter whole, in float32, with settings that the program states."""
    if not draft.plan.has_native_update:
        return
    census = Census(draft.program)
    groups = defaultdict(list)
    for op in filter(ir.is_optimizer, draft.program.global_block().ops):
        optimizer = optimizers.of_op(op)
        if not optimizer or not _is_plain(op, draft.parameters):
            continue
        form = optimizer.merged_form(op)
        if form:
            operator, inputs, named_settings = form
            rate = ir.operand(op, "learning_rate")
            groups[operator, inputs, tuple(named_settings.items()), rate.hash()].append(op)
    for (operator, inputs, settings, _), ops in groups.items():
        lists = {name: [ir.operand(op, name) for op in ops] for name in inputs}
        homes, offsets = zip(*map(buckets.place_of, lists["grad"]), strict=True)
        distinct = {home.hash(): home for home in homes}
        lists["grad"] = list(distinct.values())
        with ir.inserting_before(ops[-1]):
            device.current().call(
                operator,
                **lists,  # The optimizer names its own inputs and settings.
                **dict(settings),
                lr=ir.operand(ops[0], "learning_rate"),
                buckets=[list(distinct).index(home.hash()) for home in homes],
                offsets=list(offsets),
            )
        ir.erase(ops)
    yield census.report("merge_updates_pass", "backbone")


def _is_plain(op: Operation, parameters: Collection[str]) -> bool:
    weights = ir.operand(op, "param")
    return (
        ir.producer(weights) == "parameter"
        and weights.name in parameters
        and weights.dtype == paddle.float32
        and ir.operand(op, "grad").dtype == paddle.float32
        and ir.operand(op, "learning_rate").dtype == paddle.float32
        and all(result.use_empty() for result in op.results())
    )
