"""Which classes a rank holds, and which of them a step uses."""

import math
from dataclasses import dataclass

import paddle

from passes import ir
from passes.ir import Value
from plsc import device
from plsc.distributed import collectives, hashing, job, joining
from plsc.distributed.assertion import require
from plsc.distributed.hashing import StepKey, integer
from plsc.errors import UserError

_SHUFFLE_ROUNDS = 8
_WHOLE = (paddle.int64, paddle.int32)


def shard(count: int, rank: int, world_size: int) -> range:
    """The part of `range(count)` that falls to `rank`."""
    size, extra = divmod(count, world_size)
    start = size * rank + min(rank, extra)
    length = size + 1 if rank < extra else size
    return range(start, start + length)


@dataclass(frozen=True)
class Sample:
    """One shard's sample: every positive that it owns, ascending, then negatives up to the quota."""

    classes: range
    quota: int
    labels: Value  # of the global batch
    key: StepKey
    index: Value  # rows of the shard, without repeats
    target: Value  # each label's place in `index`, or -1 if another shard owns it

    def correction(self) -> Value:
        """float32 [2]: the number of positives, and the log of how many classes each negative stands for."""
        positives = (self.target.max(keepdim=True) + integer(1)).astype("float64")
        left = paddle.clip(paddle.full([1], len(self.classes), "float64") - positives, min=1)
        drawn = paddle.clip(paddle.full([1], self.quota, "float64") - positives, min=1)
        return paddle.concat([positives, paddle.log(left / drawn)]).astype("float32")


def draw(labels: Value, classes: range, quota: int, key: StepKey, offered: Value | None = None) -> Sample:
    """Sample with built-in ops, at a cost that follows the sample.

    The negatives are the first of the classes `offered` that this shard owns and has not yet taken, or else
    uniform.
    """
    count = integer(len(classes))
    local = labels - integer(classes.start)
    owned = paddle.logical_and(local >= integer(0), local < count)
    if quota >= len(classes):
        index = paddle.arange(len(classes), dtype="int64")
        place = local
    else:
        rows = paddle.where(owned, local, count)
        if offered is None:
            candidates = _shuffled_start(len(classes), quota, key.value())
        else:
            candidates = _distinct(offered, classes)
        index, place = _positives_then_negatives(rows, candidates, len(classes), quota, offered is None)
    return Sample(classes, quota, labels, key, index, paddle.where(owned, place, integer(-1)))


def _positives_then_negatives(
    rows: Value, candidates: Value, count: int, quota: int, enough: bool
) -> tuple[Value, Value]:
    """`rows` holds `count` where a label is foreign. No op here has a data-dependent shape but the last."""
    ordered = paddle.sort(paddle.concat([rows, integer(count)]))
    position = paddle.cumsum(paddle.ones_like(ordered)) - integer(1)
    is_new = paddle.logical_and(paddle.searchsorted(ordered, ordered) == position, ordered < integer(count))
    # A candidate past the shard becomes `count`, which `ordered` always holds, so it drops out too.
    candidates = paddle.minimum(candidates, integer(count))
    is_negative = paddle.gather(ordered, paddle.searchsorted(ordered, candidates)) != candidates

    offered = paddle.concat([ordered, candidates])
    kept = paddle.concat([is_new, is_negative]).astype("int64")
    slots = paddle.cumsum(kept) * kept  # from 1; slot 0 takes what is dropped
    packed = paddle.scatter(paddle.zeros_like(offered), slots, offered)
    is_full = enough and 0 <= rows.shape[0] <= quota
    end = quota + 1
    if not is_full:
        positives = is_new.astype("int64").sum()
        wanted = paddle.maximum(positives, integer(quota))
        length = paddle.minimum(wanted, kept.sum())
        end = length + integer(1)
    index = paddle.slice(packed, [0], [1], [end])
    ir.set_shape(index, [quota if is_full else -1])
    return index, paddle.gather(slots, paddle.searchsorted(ordered, rows)) - integer(1)


def _distinct(offered: Value, classes: range) -> Value:
    """The offered classes as rows of the shard. A repeat or another shard's class lies past its end."""
    if not isinstance(offered, paddle.pir.Value) or offered.ndim != 1 or offered.dtype not in _WHOLE:
        raise UserError("a sampler must return class numbers, as int64 of one dimension")
    rows = ir.cast(offered, paddle.int64) - integer(classes.start)
    count = integer(len(classes))
    order = paddle.argsort(rows, stable=True)
    ordered = paddle.gather(rows, order)
    first = paddle.gather(order, paddle.searchsorted(ordered, rows))
    is_first = first == paddle.cumsum(paddle.ones_like(rows)) - integer(1)
    return paddle.where(paddle.logical_and(is_first, rows >= integer(0)), rows, count)


def _shuffled_start(count: int, quota: int, key: Value) -> Value:
    """The start of a random permutation of a square >= count, long enough to hold `quota` below count."""
    side = math.isqrt(count - 1) + 1
    random = hashing.hashed(key, paddle.arange(_SHUFFLE_ROUNDS * side, dtype="int64"))
    offsets = hashing.shift_right(hashing.shift_right(random, 32) * integer(side), 32)
    positions = paddle.arange(quota + side * side - count, dtype="int64")
    high = paddle.floor_divide(positions, integer(side))
    low = paddle.remainder(positions, integer(side))
    for offset in paddle.split(offsets, _SHUFFLE_ROUNDS):
        high, low = low, paddle.remainder(high + paddle.gather(offset, low), integer(side))
    return high * integer(side) + low


def step_key(step: Value, seed: int, rank: int) -> StepKey:
    return StepKey(hashing.stream(seed, hashing.Purpose.SAMPLING, rank), step)


def flat_labels(labels: Value) -> Value:
    if labels.dtype not in _WHOLE or labels.shape[1:] not in ([], [1]) or not labels.shape:
        raise UserError(f"labels must be int64 of shape [batch], not {labels.dtype} of shape {labels.shape}")
    return ir.cast(labels if len(labels.shape) == 1 else labels.reshape([-1]), paddle.int64)


def in_range(labels: Value, num_classes: int) -> Value:
    return paddle.logical_and(labels >= integer(0), labels < integer(num_classes))


def require_in_range(labels: Value, num_classes: int) -> None:
    require(in_range(labels, num_classes).all(), f"every label must be from 0 to {num_classes - 1}", labels)


def distributed_partial_fc_sample(
    weight: Value, label: Value, num_sample: int, seed: int = 0
) -> tuple[Value, Value, Value]:
    """Sample rows of a class-sharded weight, and return `(mapped_label, sampled_label, sampled_weight)`.

    It has the meaning of OneFlow's function of the same name. Each run of the program draws a new sample.

    - `weight` is this rank's shard, `[its classes, dim]`. Shards are in rank order and may differ in size.
    - `num_sample` is the total over the ranks, divided evenly among them. A rank that owns more of the
      batch's labels than its share keeps them all, and its results are longer.
    - `sampled_label` has the class ids that this rank sampled: first those that occur in any rank's `label`,
      in ascending order, and then uniform negatives.
    - `sampled_weight` has their rows. Only these rows get a gradient.
    - `mapped_label` is the position of each `label` in all ranks' `sampled_label`, joined in rank order.
    """
    joining.require_joined()
    rank = job.rank()
    sizes = job.all_gather_json(weight.shape[0])
    quotas = [len(shard(num_sample, other, len(sizes))) for other in range(len(sizes))]
    if any(not 1 <= quota <= size for quota, size in zip(quotas, sizes, strict=True)) or num_sample < 1:
        raise UserError(
            f"num_sample {num_sample} must give each rank from 1 to all of its rows; they hold {sizes}"
        )
    weight.is_distributed = True  # tells plsc.minimize that the ranks' copies differ

    labels = collectives.all_gather(collectives.of_equal_batch(flat_labels(label)))
    require_in_range(labels, sum(sizes))
    key = step_key(hashing.count_run(hashing.create_counter("sampler_step")), seed, rank)
    sample = draw(labels, range(sum(sizes[:rank]), sum(sizes[: rank + 1])), quotas[rank], key)
    lengths = collectives.all_gather(device.current().upload(paddle.numel(sample.index).reshape([1])))
    before = (paddle.cumsum(lengths) - lengths)[rank]
    mapped = collectives.all_sum(
        paddle.where(sample.target >= integer(0), sample.target + before, integer(0))
    )
    sampled_label = sample.index + integer(sample.classes.start)
    return collectives.own_part(mapped), sampled_label, paddle.gather(weight, sample.index)
