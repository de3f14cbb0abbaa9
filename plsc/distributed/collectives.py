"""Collective ops inside a program. None of them passes a gradient back; on one rank they add nothing."""

import math
from collections.abc import Sequence

import paddle

from passes import ir
from passes.ir import Value
from plsc.distributed import job
from plsc.distributed.assertion import require
from plsc.errors import UserError

RING = 0
BUCKET_BYTES = 32 << 20
_SUM = 0


def all_gather(x: Value) -> Value:
    """All ranks' `x`, joined along the first axis."""
    return x if job.world_size() == 1 else ir.ops.all_gather(x, RING, job.world_size())


def all_sum(x: Value) -> Value:
    return x if job.world_size() == 1 else ir.ops.all_reduce(x, RING, _SUM)


def broadcast(x: Value) -> Value:
    """Rank 0's `x`."""
    return x if job.world_size() == 1 else ir.ops.broadcast(x, RING, 0)


def own_part(x: Value) -> Value:
    """This rank's share of a global batch."""
    if job.world_size() == 1:
        return x
    return x.reshape([job.world_size(), -1, *x.shape[1:]])[job.rank()]


def sum_of_own_part(x: Value) -> Value:
    """This rank's share of the sum of all ranks' `x`."""
    if job.on_gpu() and job.world_size() > 1:
        return ir.ops.reduce_scatter(x, RING, job.world_size())
    return own_part(all_sum(x))  # reduce_scatter has no CPU kernel


def all_sum_in_buckets(values: Sequence[Value]) -> list[Value]:
    """`all_sum` of each value, in few large exchanges."""
    if job.world_size() == 1:
        return list(values)
    summed = list(values)
    for bucket in _buckets(values):
        if len(bucket) == 1:
            summed[bucket[0]] = all_sum(values[bucket[0]])
            continue
        joined = all_sum(paddle.concat([values[i].reshape([-1]) for i in bucket]))
        parts = paddle.split(joined, [math.prod(values[i].shape) for i in bucket])
        for i, part in zip(bucket, parts, strict=True):
            summed[i] = part.reshape(values[i].shape)
    return summed


def _buckets(values: Sequence[Value]) -> list[list[int]]:
    buckets: list[list[int]] = []
    room, dtype = 0, None
    for i, value in enumerate(values):
        size = BUCKET_BYTES + 1 if -1 in value.shape else ir.size_in_bytes(value)
        if size > room or value.dtype != dtype:
            buckets.append([])
            room, dtype = BUCKET_BYTES, value.dtype
        buckets[-1].append(i)
        room -= size
    return buckets


def of_equal_batch(x: Value) -> Value:
    """`x`, refused unless its batch is as long on every rank: at once, or in each run if that is dynamic."""
    if job.world_size() == 1:
        return x
    declared = job.all_gather_json(x.shape[0])
    if len(set(declared)) > 1:
        raise UserError(f"every rank must have the same batch size, but they have {declared}")
    if x.shape[0] != -1:
        return x
    sizes = all_gather(paddle.shape(x)[:1].astype("int64"))
    require(sizes.min() == sizes.max(), "every rank must have the same batch size", sizes)
    # Should the executor reach the next exchange before the check, it must not hang on unequal lengths.
    return paddle.slice(x, [0], [0], [sizes.min()])
