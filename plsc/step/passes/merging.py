"""One native operator for the updates of many parameters, where each op costs a launch.

    before: momentum_ for each parameter, or adamw_
    after:  plsc_many_momentum, or plsc_many_adamw, for all that have the same settings

Paddle's own `merged_momentum_` cannot run in a PIR program, and with weight decay it merges no launch.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import paddle

from passes import ir
from passes.ir import Operation
from passes.report import Census, Report
from passes.row_update import l2_coefficient
from plsc.kernels.build import call
from plsc.step.passes.draft import Draft

# Each stock op's native twin, and the inputs that it takes as lists.
_TWINS = {
    "momentum_": ("plsc_many_momentum", ("param", "grad", "velocity")),
    "adamw_": ("plsc_many_adamw", ("param", "grad", "moment1", "moment2", "beta1_pow", "beta2_pow")),
}


def merge_updates(draft: Draft) -> Iterator[Report]:
    """Only the ops that update a parameter whole, in float32, with settings that the program states."""
    if not draft.plan.merges_updates:
        return
    census, groups = Census(draft.program), defaultdict(list)
    for op in draft.program.global_block().ops:
        if ir.kind(op) in _TWINS and _is_plain(op, draft.parameters) and None not in _settings(op).values():
            groups[(ir.kind(op), ir.operand(op, "learning_rate").hash(), *_settings(op).values())].append(op)
    for ops in groups.values():
        twin, inputs = _TWINS[ir.kind(ops[0])]
        lists = {name: [ir.operand(op, name) for op in ops] for name in inputs}
        with ir.inserting_before(ops[-1]):
            call(twin, **lists, lr=ir.operand(ops[0], "learning_rate"), **_settings(ops[0]))
        ir.erase(ops)
    yield census.report("merge_updates_pass", "backbone")


def _is_plain(op: Operation, parameters: Collection[str]) -> bool:
    weights, settings = ir.operand(op, "param"), op.attrs()
    return (
        ir.producer(weights) == "parameter"
        and weights.name in parameters
        and weights.dtype == ir.operand(op, "grad").dtype == paddle.float32
        and ir.operand(op, "learning_rate").dtype == paddle.float32
        and all(result.use_empty() for result in op.results())
        and (settings.get("rescale_grad", 1), settings.get("lr_ratio", 1)) == (1, 1)
        and not (settings.get("amsgrad") or settings.get("use_global_beta_pow"))
    )


def _settings(op: Operation) -> dict[str, Any]:
    settings = op.attrs()
    if ir.kind(op) == "momentum_":
        return {"mu": settings["mu"], "l2": l2_coefficient(op), "nesterov": settings["use_nesterov"]}
    constants = {name: ir.literal(ir.operand(op, name)) for name in ("beta1", "beta2", "epsilon")}
    return {**constants, "decay": settings["coeff"] if settings["with_decay"] else 0.0}
