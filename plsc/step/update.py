"""The optimizer's ops, and a description of what they do to a head's centres."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle

from passes import ir, optimizers
from passes.ir import Operation, Program, Value
from passes.matching.row_gradient import DenseGradient
from passes.matching.table import Table
from passes.rewrites.row_update import decoupled_decay
from plsc.errors import UserError
from plsc.head.graph import HeadGraph
from plsc.head.options import HeadOptions
from plsc.step.plan import Optimizing


def describe(optimizer: Any, heads: Sequence[HeadOptions], grad_norm_clip: bool, runs: int) -> Optimizing:
    """What the plan needs to know. An optimizer that cannot do as the heads ask is refused."""
    known = optimizers.of_python(optimizer)
    if known is None:
        raise UserError(f"plsc.minimize takes {optimizers.class_names()}, not {type(optimizer).__name__}")
    if any(isinstance(entry, dict) for entry in optimizer._param_groups or ()):
        raise UserError(
            "a static program ignores parameter groups: set rates and decay with paddle.ParamAttr"
        )
    for head in heads:
        allowed = (None, 0) if isinstance(optimizer, paddle.optimizer.SGD) else (None,)
        if not isinstance(optimizer, paddle.optimizer.Momentum) and head.center_momentum not in allowed:
            raise UserError(f"center_momentum needs the Momentum optimizer, not {type(optimizer).__name__}")
    own_clip = type(optimizer._grad_clip).__name__ if optimizer._grad_clip else None
    return Optimizing(known, "grad_norm_clip" if grad_norm_clip else own_clip, runs)


def trainable_parameters(program: Program, optimizer: Any, heads: Sequence[HeadGraph]) -> list[Value]:
    """The optimizer's parameters, or all of the program's if it was given none, without the centres."""
    parameters = optimizer._parameter_list or program.global_block().all_parameters()
    tables = {head.table_name for head in heads}
    return [
        each for each in parameters if each.trainable and not each.stop_gradient and each.name not in tables
    ]


def global_norm_limit(optimizer: Any) -> float | None:
    """The limit of the optimizer's own ClipGradByGlobalNorm, which would count this rank's shard alone."""
    clip = optimizer._grad_clip
    return clip.clip_norm if isinstance(clip, paddle.nn.ClipGradByGlobalNorm) else None


def append_update(
    program: Program,
    optimizer: Any,
    gradients: list[tuple[Value, Value]],
    heads: Sequence[HeadGraph],
    decay: float,
) -> None:
    optimizer._dtype = paddle.float32  # of the learning rate; `optimizer.backward` would have set it
    clip = optimizer._grad_clip
    optimizer._grad_clip = clip if global_norm_limit(optimizer) is None else None
    try:
        ops = optimizer.apply_gradients(gradients)
    finally:
        optimizer._grad_clip = clip
    if decay:
        for op in filter(ir.is_optimizer, ops):
            _decay_before(op, decay)
    for head in heads:
        op = Table.find(program, head.table_name).update_op()
        if ir.kind(op) == "momentum_" and head.options.center_momentum is not None:
            _replace_momentum(op, head.options.center_momentum)


def _decay_before(update: Operation, decay: float) -> None:
    master = ir.operand(update, "master_param")
    weights = ir.operand(update, "param") if master is None else master
    with ir.inserting_before(update):
        keep = 1 - ir.operand(update, "learning_rate").reshape([]) * decay
        ir.ops.multiply_(weights, ir.cast(keep, weights.dtype))


def _replace_momentum(op: Operation, mu: float) -> None:
    settings = op.attrs()
    weights, gradient, velocity, rate = op.operands_source()[:4]
    with ir.inserting_before(op):
        ir.ops.momentum_(
            weights,
            gradient,
            velocity,
            rate,
            None,
            mu,
            settings["use_nesterov"],
            settings["regularization_method"],
            settings["regularization_coeff"],
            settings["multi_precision"],
            settings["rescale_grad"],
        )
    ir.erase([op])


def row_state(program: Program, head: HeadGraph) -> dict[str, str]:
    """The variables that hold a row for each class, before the passes drop any."""
    table = Table.find(program, head.table_name)
    inputs = {key: ir.operand(table.update_op(), name) for name, key in table.optimizer().state.items()}
    return {"centers": table.name} | {key: value.name for key, value in inputs.items() if value is not None}


@dataclass(frozen=True)
class Rule:
    """The centres' update as the native operators take it: `Rule` in kernels/head/formulas.h."""

    kind: int
    lr: Value
    keep: Value | None
    l2: float
    nesterov: bool = False
    beta1: float = 0.0  # also the momentum; SGD's is 0
    beta2: float = 0.0
    epsilon: float = 0.0
    decay: float = 0.0
    first_power: Value | None = None
    second_power: Value | None = None

    @classmethod
    def of(cls, program: Program, head: HeadGraph) -> "Rule":
        table = Table.find(program, head.table_name)
        op = table.update_op()
        decay = decoupled_decay(table, op)
        optimizer = table.optimizer(l2=DenseGradient.trace(table, op).decay)
        keep = None if decay is None else decay.operand_source(1)
        return cls(
            lr=ir.operand(op, "learning_rate"), keep=keep, l2=optimizer.l2, **optimizer.kernel_rule(op)
        )

    def count_step(self) -> None:
        """Advance Adam's powers of the betas, as the optimizer's own op would have done."""
        for power, beta in ((self.first_power, self.beta1), (self.second_power, self.beta2)):
            if power is not None:
                paddle.assign(paddle.scale(power, beta), power)
