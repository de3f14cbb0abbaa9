"""Shuffling a global batch across the ranks and back, for shuffled batch norm."""

import paddle

from passes.ir import Value
from plsc.distributed import collectives, hashing, joining


def batch_shuffle(x: Value, seed: int = 0) -> tuple[Value, Value]:
    """Shuffle the global batch across the ranks, and return `(shuffled, idx_unshuffle)`.

    The order depends on `seed` and the step, so all ranks agree on it. No gradient flows through the result.
    """
    joining.require_joined()
    everything = collectives.all_gather(collectives.of_equal_batch(x.detach()))
    step = hashing.count_run(hashing.create_counter("shuffle_step"))
    key = hashing.StepKey(hashing.stream(seed, hashing.Purpose.SHUFFLING), step).value()
    size = everything.shape[0] if x.shape[0] != -1 else paddle.shape(everything)[0]
    order = paddle.argsort(hashing.hashed(key, paddle.arange(size, dtype="int64")))
    return _rows(everything, order), paddle.argsort(order)


def batch_unshuffle(x: Value, idx_unshuffle: Value) -> Value:
    """Undo `batch_shuffle` on any per-sample result, so that each rank gets its own samples back."""
    joining.require_joined()
    return _rows(collectives.all_gather(collectives.of_equal_batch(x.detach())), idx_unshuffle)


def _rows(everything: Value, order: Value) -> Value:
    rows = paddle.gather(everything, collectives.own_part(order))
    rows.stop_gradient = True
    return rows
