"""Many small gradients as a few large ones, summed over the ranks while the backward pass still runs.

before: backward ops ... [unscale, clip] each gradient
after:  backward ops, pack, all_reduce, backward ops, pack, all_reduce ... [unscale, clip] each, split
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, takewhile

import paddle

from passes import ir
from passes.ir import Program, Value
from plsc import device
from plsc.distributed import collectives, job
from plsc.step import packing
from plsc.step.gradients import Gradient, is_table

BUCKET_BYTES = 32 << 20


def merge(program: Program, gradients: Sequence[Gradient], sums: bool, natively: bool) -> list[Gradient]:
    """Each bucket is made, and with `sums` sent, right after the last of its gradients."""
    here = device.current()
    order = ir.positions(program)
    shared = [gradient for gradient in gradients if not gradient.is_sharded]
    merged = [gradient for gradient in gradients if gradient.is_sharded]
    for bucket in _buckets(sorted(shared, key=lambda each: order[each.value.get_defining_op().id()])):
        with ir.inserting_after(bucket[-1].value.get_defining_op()):
            value = _joined(bucket, natively)
            summed = collectives.all_sum(value) if sums else value
        ir.erase([each.value.get_defining_op() for each in bucket if _is_replaced(each.value, value)])
        if sums and job.world_size() > 1:
            here.move_aside([summed.get_defining_op()])
        merged.append(Gradient([gradient.parameters[0] for gradient in bucket], summed, bucket[0].index))
    return merged


def sum_over_ranks(gradients: Sequence[Gradient]) -> None:
    for gradient in gradients:
        if not gradient.is_sharded:
            gradient.value = collectives.all_sum(gradient.value)


def split(gradients: Sequence[Gradient]) -> list[tuple[Value, Value]]:
    """Each parameter with its own gradient."""
    pairs: list[tuple[Value, Value]] = []
    for gradient in gradients:
        shapes = [parameter.shape for parameter in gradient.parameters]
        parts = [gradient.value]
        if len(shapes) > 1:
            flat = paddle.split(gradient.value, [math.prod(shape) for shape in shapes])
            parts = [part.reshape(shape) for part, shape in zip(flat, shapes, strict=True)]
        pairs += zip(gradient.parameters, parts, strict=True)
    return pairs


def place_of(gradient: Value) -> tuple[Value, int]:
    """The bucket that `split` took `gradient` from, and where in it that begins. Otherwise, itself and 0."""
    part = gradient.get_defining_op().operand_source(0) if ir.producer(gradient) == "reshape" else gradient
    parts = part.get_defining_op()
    if parts.name() != "builtin.split" or ir.producer(parts.operand_source(0)) != "split":
        return gradient, 0
    bucket = parts.operand_source(0).get_defining_op().operand_source(0)
    before = takewhile(lambda each: not each.is_same(part), parts.results())
    return (bucket, sum(each.shape[0] for each in before)) if bucket.ndim == 1 else (gradient, 0)


def _joined(bucket: Sequence[Gradient], natively: bool) -> Value:
    """Gradients in half precision are widened as they are joined."""
    if len(bucket) == 1:
        return bucket[0].value
    return packing.packed([_before_its_cast(each.value) for each in bucket], bucket[0].value.dtype, natively)


def _before_its_cast(value: Value) -> Value:
    return value.get_defining_op().operand_source(0) if ir.producer(value) == "cast" else value


def _is_replaced(value: Value, joined: Value) -> bool:
    return value.use_empty() and not value.is_same(joined)


def _buckets(gradients: Sequence[Gradient]) -> list[list[Gradient]]:
    """The buckets, in the order in which they fill up. Each holds gradients of one kind."""
    by_kind: dict[tuple, list[list[Gradient]]] = defaultdict(list)
    room: dict[tuple, int] = {}
    for gradient in gradients:
        kind = gradient.value.dtype, _before_its_cast(gradient.value).dtype, gradient.is_clipped
        (parameter,) = gradient.parameters
        size = BUCKET_BYTES + 1 if is_table(parameter) else ir.size_in_bytes(parameter)
        if size > room.get(kind, -1) or len(by_kind[kind][-1]) == packing.MOST_IN_A_LAUNCH:
            by_kind[kind].append([])
            room[kind] = BUCKET_BYTES
        by_kind[kind][-1].append(gradient)
        room[kind] -= size
    place = {id(gradient): number for number, gradient in enumerate(gradients)}
    return sorted(chain.from_iterable(by_kind.values()), key=lambda bucket: place[id(bucket[-1])])
