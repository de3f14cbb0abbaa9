"""Many small gradients as a few large ones, summed over the ranks while the backward pass still runs.

before: backward ops ... [unscale, clip] each gradient
after:  backward ops, concat, all_reduce, backward ops, concat, all_reduce ... [unscale, clip] each, split
"""

import math
from collections.abc import Sequence

import paddle

from passes import ir
from passes.ir import Program
from plsc import device
from plsc.distributed import collectives, job
from plsc.step.gradients import Gradient, is_table

BUCKET_BYTES = 32 << 20


def merge(program: Program, gradients: Sequence[Gradient], sums: bool) -> list[Gradient]:
    """Each bucket is made, and with `sums` sent, right after the last of its gradients."""
    here, order = device.current(), ir.positions(program)
    if job.world_size() == 1 and not here.is_asynchronous:
        return list(gradients)
    shared = [gradient for gradient in gradients if not gradient.is_sharded]
    merged = [gradient for gradient in gradients if gradient.is_sharded]
    for bucket in _buckets(sorted(shared, key=lambda each: order[each.value.get_defining_op().id()])):
        with ir.inserting_after(bucket[-1].value.get_defining_op()):
            parts = [gradient.value for gradient in bucket]
            value = paddle.concat([part.reshape([-1]) for part in parts]) if len(parts) > 1 else parts[0]
            summed = collectives.all_sum(value) if sums else value
        if sums and job.world_size() > 1:
            here.move_aside([summed.get_defining_op()])
        merged.append(Gradient([gradient.parameters[0] for gradient in bucket], summed, bucket[0].index))
    return merged


def sum_over_ranks(gradients: Sequence[Gradient]) -> None:
    for gradient in gradients:
        gradient.value = gradient.value if gradient.is_sharded else collectives.all_sum(gradient.value)


def split(gradients: Sequence[Gradient]) -> list[tuple[ir.Value, ir.Value]]:
    """Each parameter with its own gradient."""
    pairs: list[tuple[ir.Value, ir.Value]] = []
    for gradient in gradients:
        shapes, parts = [parameter.shape for parameter in gradient.parameters], [gradient.value]
        if len(shapes) > 1:
            flat = paddle.split(gradient.value, [math.prod(shape) for shape in shapes])
            parts = [part.reshape(shape) for part, shape in zip(flat, shapes, strict=True)]
        pairs += zip(gradient.parameters, parts, strict=True)
    return pairs


def _buckets(gradients: Sequence[Gradient]) -> list[list[Gradient]]:
    buckets: list[list[Gradient]] = []
    room, kind = 0, None
    for gradient in gradients:
        size = (
            BUCKET_BYTES + 1 if is_table(gradient.parameters[0]) else ir.size_in_bytes(gradient.parameters[0])
        )
        if size > room or (gradient.value.dtype, gradient.is_clipped) != kind:
            buckets.append([])
            room, kind = BUCKET_BYTES, (gradient.value.dtype, gradient.is_clipped)
        buckets[-1].append(gradient)
        room -= size
    return buckets
