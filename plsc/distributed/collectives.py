"""Collective ops inside a program. None of them passes a gradient back; on one rank they add nothing."""

import paddle

from passes import ir
from passes.ir import Value
from plsc import device
from plsc.distributed import job
from plsc.distributed.assertion import require
from plsc.errors import UserError

RING = 0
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
    if device.current().has_reduce_scatter and job.world_size() > 1:
        return ir.ops.reduce_scatter(x, RING, job.world_size())
    return own_part(all_sum(x))


def of_equal_batch(x: Value) -> Value:
    """`x`, refused unless its batch is as long on every rank: at once, or in each run if that is dynamic."""
    if job.world_size() == 1:
        return x
    declared = job.all_gather_json(x.shape[0])
    if len(set(declared)) > 1:
        raise UserError(f"every rank must have the same batch size, but they have {declared}")
    if x.shape[0] != -1:
        return x
    sizes = all_gather(device.current().upload(paddle.shape(x)[:1].astype("int64")))
    require(sizes.min() == sizes.max(), "every rank must have the same batch size", sizes)
    # Should the executor reach the next exchange before the check, it must not hang on unequal lengths.
    return paddle.slice(x, [0], [0], [sizes.min()])
