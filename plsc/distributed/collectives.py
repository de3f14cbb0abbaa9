"""Collective ops inside a program. None of them passes a gradient back; on one rank they add nothing."""

import contextlib
import re
from collections.abc import Iterator

import paddle

from passes import ir
from passes.ir import Operation, Value
from plsc import device
from plsc.distributed import job
from plsc.distributed.assertion import require
from plsc.errors import UserError

_RANDOM = re.compile("gaussian|uniform|rand(int|perm)|bernoulli|multinomial|poisson|exponential|dirichlet")


def all_gather(x: Value) -> Value:
    """All ranks' `x`, joined along the first axis."""
    return x if job.world_size() == 1 else ir.all_gather(x, job.world_size())


def all_sum(x: Value) -> Value:
    return x if job.world_size() == 1 else ir.all_sum(x)


def broadcast(x: Value) -> Value:
    """Rank 0's `x`."""
    return x if job.world_size() == 1 else ir.broadcast(x)


def own_part(x: Value) -> Value:
    """This rank's share of a global batch."""
    if job.world_size() == 1:
        return x
    return x.reshape([job.world_size(), -1, *x.shape[1:]])[job.rank()]


def sum_of_own_part(x: Value) -> Value:
    """This rank's share of the sum of all ranks' `x`."""
    if device.current().has_reduce_scatter and job.world_size() > 1:
        return ir.reduce_scatter(x, job.world_size())
    return own_part(all_sum(x))


@contextlib.contextmanager
def same_on_every_rank() -> Iterator[list[Operation]]:
    """Random numbers drawn inside are rank 0's. Afterwards the list holds the ops that were built."""
    block = paddle.static.default_main_program().global_block()
    built = list[Operation]()
    before = {op.id() for op in block.ops}
    yield built
    built += [op for op in block.ops if op.id() not in before]
    if job.world_size() == 1:
        return
    for op in built:
        if _RANDOM.search(ir.kind(op)) and not ir.kind(op).endswith("_"):  # not in place
            uses = [slot for user in ir.users(op.result(0)) for slot in user.operands()]
            with ir.inserting_after(op):
                shared = broadcast(op.result(0))
            for slot in uses:
                if slot.source().is_same(op.result(0)):
                    slot.set_source(shared)
        elif op.has_attr("seed") or _RANDOM.search(ir.kind(op)):
            raise UserError(
                f"each rank would draw its own numbers in {op.name()}: use paddle.rand or paddle.randn"
            )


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
