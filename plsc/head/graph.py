"""The head written plainly into a program, with a record of its values for `minimize` and the passes."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import paddle

from passes import ir
from passes.ir import Program, Value
from plsc import device
from plsc.distributed import collectives, hashing, job
from plsc.distributed.assertion import require
from plsc.head import loss, sampler, softmax, start_values
from plsc.head.options import HeadOptions
from plsc.head.store import CenterStore

TABLE_NAME = "dist@fc@rank@centers"


class HeadGraph:
    """labels -> sample -> gather -> local softmax -> statistics of all ranks -> margin -> mean loss.

    A sharded head sees the global batch and its own classes. A replicated one sees its own batch and all
    classes, of which every rank draws the same sample. The margin always sees the global batch.
    """

    # Set by `backward`.
    by_statistics: Value
    by_features: Value
    by_rows: Value
    total_weight: Value | None = None  # of the global batch, unless all examples count alike

    def __init__(
        self, options: HeadOptions, features: Value, labels: Value, weights: Value | None = None
    ) -> None:
        self.options = options
        self.product_dtype = features.dtype
        self.store: CenterStore | None = None  # set by the passes
        sharded = options.model_parallel
        self.shard_rank = job.rank() if sharded else 0
        self.classes = sampler.shard(options.num_classes, self.shard_rank, job.world_size() if sharded else 1)
        self.table = self._create_table()
        self.table_name: str = self.table.name
        self._draw_sample(labels)

        features = ir.cast(features, paddle.float32)
        self._raw_features = features
        inverse_norms = softmax.inverse_norms(features)
        self._own_norm = 1 / inverse_norms
        self.own_features = features * inverse_norms.unsqueeze(1) if options.normalize else features
        self.own_features = softmax.with_bias_input(self.own_features, options)
        self.features = collectives.all_gather(self.own_features) if sharded else self.own_features
        self.target = self.sample.target if sharded else collectives.own_part(self.sample.target)
        self.rows = paddle.gather(self.table, self.sample.index)
        is_corrected = options.is_corrected and self.sample.quota < len(self.classes)
        self.correction = self.sample.correction() if is_corrected else None
        self.softmax = softmax.LocalSoftmax(
            options, self.features, self.rows, self.target, self.correction, self.product_dtype
        )

        statistics = collectives.all_gather(self.softmax.statistics.unsqueeze(0))
        if not sharded:  # the ranks' batches side by side, as one shard's
            statistics = statistics.transpose([1, 0, 2]).flatten(1).unsqueeze(0)
        norm = collectives.all_gather(self._own_norm)
        self._statistics = statistics
        self._cosine = statistics[:, 1].sum(0)
        self.margin = loss.MarginLoss(options, statistics[:, 0], self._cosine, norm)

        losses = self.margin.losses
        if not device.current().checks_values:
            # Raising would wait for the device in every step; a NaN loss skips the step instead.
            valid = sampler.in_range(self._checked_labels, options.num_classes)
            losses = paddle.where(valid, losses, paddle.full_like(losses, float("nan")))
        self._shares = self._shares_of(weights)
        self._mean = self._averaged(losses)
        # An op of its own: the caller's handle outlives the passes, and differentiation can stop here.
        self.loss = paddle.assign(self._mean)
        self.loss.stop_gradient = False

    def backward(self, by_loss: Value) -> Value:
        """Emit the gradient of the sampled rows (`by_rows`).

        Returns a term whose gradient is this rank's part of all the other gradients. This is written by
        hand, because Paddle silently passes no gradient through a collective.
        """
        labels = self.sample.labels
        sharded = self.options.model_parallel
        batch = paddle.numel(labels).astype("float32") if labels.shape[0] == -1 else labels.shape[0]
        by_each = by_loss / batch if self._shares is None else by_loss * self._shares
        by_statistics, by_norm, rest = self.margin.backward(self.shard_rank, by_each)
        if not sharded:
            by_statistics = collectives.own_part(by_statistics.transpose([1, 0])).transpose([1, 0])
        self.by_statistics = by_statistics
        self.by_features, self.by_rows = self.softmax.backward(self.by_statistics)
        by_own = collectives.sum_of_own_part(self.by_features) if sharded else self.by_features
        term = (self.own_features * by_own.detach()).sum()
        if rest is not None:  # every rank has all of it
            term += rest / job.world_size()
        if by_norm is not None:
            term += (self._own_norm * collectives.own_part(by_norm).detach()).sum()
        return term

    def health(self, apart: int) -> dict[str, Value]:
        cosine = self._cosine.detach()
        raw = self._raw_features.detach()
        norm = 1 / softmax.inverse_norms(raw)
        own = raw / norm.unsqueeze(1)
        is_nearest = cosine * self.options.scale > self._statistics.detach()[:, 2].max(0)
        found = {
            "train_accuracy": self._averaged(is_nearest.astype("float32")),
            "embedding_norm": norm.mean(),
        }
        if self.options.normalize:
            found["center_angle"] = self._averaged(paddle.acos(paddle.clip(cosine, -1, 1))) * (180 / math.pi)
        # The batch is shuffled, so an image and the one that is `apart` places before it are a random pair.
        found["pair_similarity"] = paddle.dot(own, paddle.concat([own[-apart:], own[:-apart]])).abs().mean()
        return found

    def other_readers(self) -> list[ir.Operation]:
        """The user's own ops on the centres. Ask before the backward pass."""
        return [op for op in ir.users(self.table) if op.id() != self.rows.get_defining_op().id()]

    def has_term_in(self, loss: Value) -> bool:
        """Whether a gradient flows from `loss` to the centres other than through this head."""
        pending = self.other_readers()
        seen = set()
        while pending:
            op = ir.outermost(pending.pop())
            results = [each for each in op.results() if each.initialized() and not each.stop_gradient]
            if any(loss.is_same(result) for result in results):
                return True
            if op.id() not in seen:
                seen.add(op.id())
                pending += [user for result in results for user in ir.users(result)]
        return False

    def rounding_key(self) -> hashing.StepKey:
        """This step's random stream for storing centres in bfloat16."""
        stream = hashing.stream(self.options.seed, hashing.Purpose.ROUNDING, self.shard_rank)
        return hashing.StepKey(stream, self.step)

    def detach_loss(self) -> None:
        """Make `loss` a leaf of automatic differentiation."""
        self._mean.stop_gradient = True

    def _shares_of(self, weights: Value | None) -> Value | None:
        """Each image's share of the mean, or None if all shares are equal."""
        if weights is None and self.options.ignore_index is None:
            return None
        counted = (self.sample.labels >= hashing.integer(0)).astype("float32")
        if weights is not None:
            weights = collectives.all_gather(weights.astype("float32").reshape([-1]))
            if device.current().checks_values:
                require((~(weights < 0)).all(), "no weight may be negative", weights)
            counted = counted * paddle.where(weights < 0, paddle.full_like(weights, float("nan")), weights)
        self.total_weight = counted.sum().detach()
        return (counted / paddle.clip(self.total_weight, min=1e-30)).detach()

    def _averaged(self, values: Value) -> Value:
        return values.mean() if self._shares is None else (values * self._shares).sum()

    def _create_table(self) -> Value:
        options = self.options

        def initializer(*_: Any) -> Value:
            return start_values.start_values(self.classes, options.width, options.seed, paddle.float32)

        name = paddle.utils.unique_name.generate(TABLE_NAME)
        shape = [len(self.classes), options.width]
        table = ir.create_parameter(
            name, shape, initializer, "float32", optimize_attr={"learning_rate": options.center_lr_scale}
        )
        table.is_distributed = options.model_parallel
        return table

    def _draw_sample(self, labels: Value) -> None:
        options = self.options
        counter = hashing.create_counter("sampler_step")
        # Right behind the labels: their exchange and the sampling need not wait for the backbone.
        ops = paddle.static.default_main_program().global_block().ops
        following = ops[ops.index(labels.get_defining_op()) + 1 :]
        with ir.inserting_before(following[0]) if following else contextlib.nullcontext():
            labels = collectives.all_gather(collectives.of_equal_batch(sampler.flat_labels(labels)))
            if labels.shape[0] == -1:
                require(paddle.shape(labels)[:1] > 0, "a batch must not be empty", paddle.shape(labels))
            self._checked_labels = labels
            if options.ignore_index is not None:
                is_ignored = labels == hashing.integer(options.ignore_index)
                self._checked_labels = paddle.where(is_ignored, hashing.integer(0), labels)
                labels = paddle.where(is_ignored, hashing.integer(-1), labels)  # which no rank holds
            if device.current().checks_values:
                sampler.require_in_range(self._checked_labels, options.num_classes)
            self.step = hashing.count_run(counter)
            key = sampler.step_key(self.step, options.seed, self.shard_rank)
            quota = options.quota(len(self.classes))
            if not options.sampler:
                self.sample = sampler.draw(labels, self.classes, quota, key)
                return
        # The user's sampler may read any value, so it comes after them all.
        with contextlib.nullcontext() if options.model_parallel else collectives.same_on_every_rank():
            offered = options.sampler(labels, self.classes, quota, key.value())
        self.sample = sampler.draw(labels, self.classes, quota, key, offered)


@dataclass
class ProgramDraft:
    """The classifiers that were called in a program, and the clones that were made of it since."""

    heads: list[HeadGraph] = field(default_factory=list)
    clones: list[Program] = field(default_factory=list)
    is_minimized: bool = False

    def note_clone(self, clone: Program, _mapping: Any) -> None:
        if not self.is_minimized:
            self.clones.append(clone)

    def finish(self) -> list[Program]:
        clones = self.clones
        self.heads = []
        self.clones = []
        self.is_minimized = True
        return clones


_drafts: WeakKeyDictionary[Program, ProgramDraft] = WeakKeyDictionary()


def draft_of(program: Program) -> ProgramDraft:
    return _drafts.setdefault(program, ProgramDraft())
