"""Paddle's `sparse_momentum` op in a PIR program: building it, and reading it back.

The op takes repeated, unsorted and int32 indices, silently ignores negative ones, and raises on an empty
index. It visits every element of the table, so that rows without a gradient still decay and move.
"""

from __future__ import annotations

import paddle

from passes import ir
from passes.errors import PassError
from passes.ir import Operation, Value, ops
from passes.matching.row_gradient import RowGradient

SETTINGS = ("mu", "use_nesterov", "regularization_method", "regularization_coeff", "multi_precision")
SLOWER = (
    "Paddle's sparse_momentum searches the index for every element of the table, "
    "so on a CPU it is slower than the dense update"
)
_PADDED = "index_is_padded"
_STATE = {"param": "Param", "velocity": "Velocity", "master_param": "MasterParam"}


def refuse_rescaling(settings: dict[str, object]) -> None:
    if settings.get("rescale_grad", 1.0) != 1.0:
        raise PassError(
            "momentum has a rescale_grad, which Paddle's dense CPU kernel ignores and its sparse one applies"
        )


def insert(momentum: Operation, table_name: str, gradient: RowGradient, l2: float) -> None:
    """Put the sparse form of the op `momentum` before it."""
    operands = {slot: ir.operand(momentum, name) for name, slot in _STATE.items()}
    state = {slot: value for slot, value in operands.items() if value is not None}
    settings = {name: momentum.attrs()[name] for name in SETTINGS}
    settings.update(
        regularization_method="l2_decay" if l2 else "", regularization_coeff=l2, axis=gradient.axis
    )
    index = gradient.index
    rows = gradient.rows
    may_be_empty = index.shape[0] <= 0
    with ir.inserting_before(momentum):
        if may_be_empty:
            shape = list(rows.shape)
            shape[gradient.axis] = 1
            index = paddle.concat([index, paddle.zeros([1], index.dtype)])
            rows = paddle.concat([rows, paddle.zeros(shape, rows.dtype)], gradient.axis)
        axis = paddle.full([1], gradient.axis, "int32")
    inputs = {**state, "Grad": rows, "Index": index, "LearningRate": ir.operand(momentum, "learning_rate")}
    donor = _donor(inputs, settings)
    template = next(op for op in donor.global_block().ops if ir.kind(op) == "sparse_momentum")
    mapping = paddle.pir.IrMapping()
    order = ("Param", "Grad", "Velocity", "Index", "LearningRate", "MasterParam")
    for old, new in zip(template.operands_source(), [*map(inputs.get, order), axis], strict=True):
        if new is not None:
            mapping.add(old, new)
    with ir.inserting_before(momentum):
        op = template.clone(mapping, paddle.pir.CloneOptions(False, True, False))
        op.move_before(momentum)
        op.set_bool_attr(_PADDED, may_be_empty)
        # The op is not in place. Unless its results take the variables' names, nothing is learnt.
        for (slot, variable), result in zip(state.items(), op.results(), strict=False):
            result.set_type(variable.type())
            ops.set_persistable_value(result, table_name if slot == "Param" else variable.name)


def gradient_of(op: Operation) -> RowGradient:
    """The gradient that `insert` was given."""

    def unpadded(value: Value) -> Value:
        if not op.attrs()[_PADDED]:
            return value
        return value.get_defining_op().operand_source(0).get_defining_op().operand_source(0)

    axis = ir.literal(ir.operand(op, "axis"))
    return RowGradient(unpadded(ir.operand(op, "index")), unpadded(ir.operand(op, "grad")), int(axis or 0))


def _donor(inputs: dict[str, Value], settings: dict[str, object]) -> ir.Program:
    """A program that holds one such op. PIR has no builder for it, but translates it from a ProgramDesc."""
    dtypes = {slot: paddle.base.data_feeder.convert_dtype(value.dtype) for slot, value in inputs.items()}
    shapes = {slot: value.shape for slot, value in inputs.items()} | {"LearningRate": [1]}
    with ir.static_mode(), paddle.pir_utils.OldIrGuard():
        program = paddle.static.Program()
        block = program.global_block()
        with paddle.static.program_guard(program, paddle.static.Program()):
            block.append_op(
                type="sparse_momentum",
                inputs={slot: paddle.static.data(slot, shapes[slot], dtypes[slot]) for slot in inputs},
                outputs={
                    f"{slot}Out": block.create_var(name=f"{slot}Out", shape=shapes[slot], dtype=dtypes[slot])
                    for slot in _STATE.values()
                    if slot in inputs
                },
                attrs=settings,
            )
    return paddle.pir.translate_to_pir(program.desc)
