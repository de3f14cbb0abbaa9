"""The backward pass across ranks, and what is done to gradients before the update."""

from collections.abc import Sequence
from dataclasses import dataclass

import paddle
from paddle.autograd import ir_backward

from passes import ir
from passes.ir import Value
from plsc.distributed import collectives, job
from plsc.errors import UserError
from plsc.head.graph import HeadGraph


@dataclass
class Gradient:
    parameter: Value
    value: Value
    index: Value | None = None  # if `value` holds these rows only

    @property
    def is_sharded(self) -> bool:
        return self.parameter.is_distributed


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
        by_losses = ir_backward.grad(
            [loss.astype("float32") * scale], [head.loss for head in heads], allow_unused=True
        )

    gradients, terms = [], []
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
        by_features = head.backward(by_loss)
        gradients.append(Gradient(head.table, head.by_rows, head.sample.index))
        # A term whose gradient by the features is exactly by_features.
        terms.append((head.own_features * by_features.detach()).sum())

    objective = sum(terms[1:], terms[0])
    if parameters and not objective.stop_gradient:
        _ask_for_both_gradients(objective.block.ops)
        values = ir_backward.grad([objective], list(parameters), allow_unused=True)
        gradients += [Gradient(*pair) for pair in zip(parameters, values, strict=True) if pair[1] is not None]
    return gradients


def _ask_for_both_gradients(ops: Sequence[ir.Operation]) -> None:
    """Two of Paddle's kernels crash on an input that needs no gradient, as in a first or frozen layer."""
    for op in ops:
        on_onednn = ir.kind(op) == "matmul" and op.result(0).dtype == paddle.bfloat16 and not job.on_gpu()
        if (ir.kind(op) == "prelu" or on_onednn) and not op.result(0).stop_gradient:
            for value in op.operands_source():
                if not value.persistable:
                    value.stop_gradient = False


def sum_over_ranks(gradients: Sequence[Gradient]) -> None:
    replicated = [gradient for gradient in gradients if not gradient.is_sharded]
    summed = collectives.all_sum_in_buckets([gradient.value for gradient in replicated])
    for gradient, value in zip(replicated, summed, strict=True):
        gradient.value = value


def densify(gradients: Sequence[Gradient]) -> None:
    """Write the centres' gradient plainly, as large as the table; the passes take that out again."""
    for gradient in gradients:
        if gradient.index is not None:
            gradient.value = ir.ops.gather_grad(gradient.parameter, gradient.index, gradient.value, 0)
            gradient.index = None


def unscale(gradients: Sequence[Gradient], watched: Value, scale: Value) -> Value:
    """Divide the gradients by `scale`. Returns whether one, or `watched`, is not finite on any rank."""
    everything = [*gradients, Gradient(None, watched)]
    # Two parameters can share one gradient tensor, which the op would divide twice.
    seen: set[int] = set()
    for gradient in everything:
        if hash(gradient.value) in seen:
            gradient.value = paddle.assign(gradient.value)
        seen.add(hash(gradient.value))
    flags = []
    for dtype in dict.fromkeys(gradient.value.dtype for gradient in everything):
        group = [gradient for gradient in everything if gradient.value.dtype == dtype]
        divisor = scale.astype("float64") if dtype == paddle.float64 else scale
        values, found = ir.ops.check_finite_and_unscale_([gradient.value for gradient in group], divisor)
        flags.append(found.astype("float32").reshape([1]))
        for gradient, value in zip(group, values, strict=True):
            gradient.value = value
    return collectives.all_sum(sum(flags[1:], flags[0])) > 0


def clip_by_global_norm(gradients: Sequence[Gradient], limit: float) -> None:
    """The norm counts each replicated parameter once, and every rank's shard."""
    clipped = [gradient for gradient in gradients if gradient.parameter.need_clip]

    def squared_norm(sharded: bool) -> Value:
        values = [
            ir.cast(gradient.value, paddle.float32) for gradient in clipped if gradient.is_sharded == sharded
        ]
        return paddle.add_n(
            [paddle.zeros([1]), *(ir.ops.squared_l2_norm(value).reshape([1]) for value in values)]
        )

    norm = paddle.sqrt(squared_norm(False) + collectives.all_sum(squared_norm(True)))
    factor = paddle.full([1], limit, "float32") / paddle.clip(norm, min=limit)
    for gradient in clipped:
        gradient.value = ir.ops.multiply(gradient.value, ir.cast(factor.reshape([]), gradient.value.dtype))
