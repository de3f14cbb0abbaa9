"""The backward pass across ranks, and what is done to gradients before the update."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import paddle

from passes import ir
from passes.gradients import differentiate
from passes.ir import Value
from passes.matching.table import Lookup
from plsc import device
from plsc.distributed import collectives, job
from plsc.errors import UserError
from plsc.head.graph import HeadGraph


@dataclass
class Gradient:
    """The gradient of one parameter, or the gradients of several similar ones, flattened and joined."""

    parameters: list[Value]
    value: Value
    index: Value | None = None  # if `value` holds these rows only

    @property
    def is_sharded(self) -> bool:
        return self.parameters[0].is_distributed

    @property
    def is_clipped(self) -> bool:
        return self.parameters[0].need_clip

    @property
    def dense_shape(self) -> list[int]:
        shapes = [parameter.shape for parameter in self.parameters]
        return shapes[0] if len(shapes) == 1 else [sum(map(math.prod, shapes))]


def is_table(parameter: Value) -> bool:
    """Whether it is looked up, so that `passes.optimize_table` may want its gradient kept apart."""
    users = ir.users(parameter)
    users += [user for op in users if ir.kind(op) == "cast" for user in ir.users(op.result(0))]
    return parameter.ndim == 2 and any(map(Lookup.match, users))


def backward(
    loss: Value, scale: Value, heads: Sequence[HeadGraph], parameters: Sequence[Value]
) -> list[Gradient]:
    """This rank's terms of the gradients of `scale` times the mean of the ranks' `loss`.

    In three stages: from `loss` down to each head's loss, through the heads, and from their features on.
    """
    scale = scale.reshape([])
    loss_is_a_head = any(loss.is_same(head.loss) for head in heads)
    for head in heads:
        head.detach_loss()
    by_losses = [None] * len(heads)
    if heads and not loss_is_a_head:
        by_losses = differentiate([loss.astype("float32") * scale], [head.loss for head in heads])

    gradients = []
    terms = []
    if not loss_is_a_head:
        terms.append(loss.astype("float32").reshape([]) * (scale / job.world_size()))
    for head, by_loss in zip(heads, by_losses, strict=True):
        by_loss = scale if loss.is_same(head.loss) else by_loss
        if by_loss is None:
            raise UserError(
                "the loss given to plsc.minimize does not depend on every classifier of its program"
            )
        if not loss_is_a_head:  # the ranks may weigh the head's loss differently
            by_loss = collectives.all_sum(by_loss.reshape([1])).reshape([]) / job.world_size()
        terms.append(head.backward(by_loss.detach()))
        gradients.append(Gradient([head.table], head.by_rows, head.sample.index))

    objective = sum(terms[1:], terms[0])
    if parameters and not objective.stop_gradient:
        _ask_for_both_gradients(objective.block.ops)
        with _asking_for_scale_and_bias(objective.block.ops):
            values = differentiate([objective], parameters)
        by_rows = {each.parameters[0].name: each for each in gradients}
        for parameter, value in zip(parameters, values, strict=True):
            if value is None:
                continue
            if sampled := by_rows.get(parameter.name):  # centres that the loss has a term on
                densify([sampled])
                sampled.value = sampled.value + value
            else:
                gradients.append(Gradient([parameter], value))
    return gradients


def _ask_for_both_gradients(ops: Sequence[ir.Operation]) -> None:
    """Some of Paddle's kernels need an input's gradient to be asked for, even in a first or frozen layer.

    Without it PReLU, oneDNN's matmul and a GPU's layer norm crash, and a GPU's batch norm gives a wrong
    gradient for its scale.
    """
    emulates_halves = not device.current().half_types
    for op in ops:
        on_onednn = ir.kind(op) == "matmul" and op.result(0).dtype == paddle.bfloat16 and emulates_halves
        is_norm = ir.kind(op) in ("batch_norm_", "layer_norm") and device.current().norms_need_input_gradient
        if (ir.kind(op) == "prelu" or on_onednn or is_norm) and not op.result(0).stop_gradient:
            for value in op.operands_source():
                if value.initialized() and not value.persistable:
                    value.stop_gradient = False


@contextmanager
def _asking_for_scale_and_bias(ops: Sequence[ir.Operation]) -> Iterator[None]:
    """Paddle's batch norm computes the gradients of both or of neither, so a frozen one gets one too."""
    frozen = []
    for op in ops:
        if ir.kind(op) != "batch_norm_":
            continue
        operands = [ir.operand(op, "scale"), ir.operand(op, "bias")]
        present = [value for value in operands if value is not None]
        if all(value.stop_gradient for value in present):
            continue
        if len(present) == 1:
            raise UserError(
                "Paddle cannot train a batch norm that has only a scale or only a bias: in place of False, "
                "give paddle.ParamAttr(trainable=False) as its weight_attr or bias_attr"
            )
        frozen += [value for value in present if value.stop_gradient]
    for value in frozen:
        value.stop_gradient = False
    yield
    for value in frozen:
        value.stop_gradient = True


def densify(gradients: Sequence[Gradient]) -> None:
    """Write the centres' gradient plainly, as large as the table; the passes take that out again."""
    for gradient in gradients:
        if gradient.index is not None:
            gradient.value = ir.ops.gather_grad(gradient.parameters[0], gradient.index, gradient.value, 0)
            gradient.index = None


def unscale(gradients: Sequence[Gradient], watched: Sequence[Value], scale: Value) -> Value:
    """Divide the gradients and `watched` by `scale`, in place.

    Returns float32 [1], which is above 0 if any of them is not finite.
    """
    everything = [*gradients, *(Gradient([], each) for each in watched)]
    # Two parameters can share one gradient tensor, which the op would divide twice.
    seen: set[int] = set()
    for gradient in everything:
        if gradient.value.hash() in seen:
            gradient.value = paddle.assign(gradient.value)
        seen.add(gradient.value.hash())
    flags = []
    for dtype in dict.fromkeys(gradient.value.dtype for gradient in everything):
        group = [gradient for gradient in everything if gradient.value.dtype == dtype]
        divisor = scale.astype("float64") if dtype == paddle.float64 else scale
        values, found = ir.ops.check_finite_and_unscale_([gradient.value for gradient in group], divisor)
        flags.append(found.astype("float32").reshape([1]))
        for gradient, value in zip(group, values, strict=True):
            gradient.value = value
    return sum(flags[1:], flags[0])


def clip_by_global_norm(gradients: Sequence[Gradient], limit: float) -> None:
    """The norm counts each replicated parameter once, and every rank's shard."""
    clipped = [gradient for gradient in gradients if gradient.is_clipped]

    def squared_norm(sharded: bool) -> Value:
        values = [
            ir.cast(gradient.value, paddle.float32) for gradient in clipped if gradient.is_sharded == sharded
        ]
        return paddle.add_n(
            [paddle.zeros([1]), *(ir.ops.squared_l2_norm(value).reshape([1]) for value in values)]
        )

    total = squared_norm(False)
    if any(gradient.is_sharded for gradient in clipped):
        total = total + collectives.all_sum(squared_norm(True))
    norm = paddle.sqrt(total)
    factor = paddle.full([1], limit, "float32") / paddle.clip(norm, min=limit)
    for gradient in clipped:
        gradient.value = ir.ops.multiply(gradient.value, ir.cast(factor.reshape([]), gradient.value.dtype))
