"""The head written plainly into a program, with a record of its values for `minimize` and the passes."""

import contextlib
from typing import Any

import paddle

from passes import ir
from passes.ir import Program, Value
from plsc import device
from plsc.distributed import collectives, job
from plsc.head import hashing, margin, sampler
from plsc.head.options import HeadOptions
from plsc.head.softmax import LocalSoftmax, inverse_norms
from plsc.head.start_values import start_values

TABLE_NAME = "dist@fc@rank@centers"


class HeadGraph:
    """labels -> sample -> gather -> local softmax -> statistics of all ranks -> margin -> mean loss.

    A sharded head sees the global batch and its own classes. A replicated one sees its own batch and all
    classes, of which every rank draws the same sample.
    """

    # Set by `backward`.
    by_statistics: Value
    by_features: Value
    by_rows: Value

    def __init__(self, options: HeadOptions, features: Value, labels: Value) -> None:
        self.options = options
        self.shards = job.world_size() if options.model_parallel else 1
        self.shard_rank = job.rank() if options.model_parallel else 0
        self.classes = sampler.shard(options.num_classes, self.shard_rank, self.shards)
        self.table = self._create_table()
        self.table_name: str = self.table.name
        self._draw_sample(labels)

        self.product_dtype = features.dtype
        features = ir.cast(features, paddle.float32)
        self.adaptive = None
        if options.loss == "AdaFace":
            norms = collectives.all_gather(1 / inverse_norms(features.detach()))
            self.adaptive = margin.AdaptiveMargins(options, norms)
        self.own_features = features * inverse_norms(features).unsqueeze(1) if options.normalize else features

        self.features = (
            collectives.all_gather(self.own_features) if options.model_parallel else self.own_features
        )
        self.target = self._seen(self.sample.target)
        self.rows = paddle.gather(self.table, self.sample.index)
        self.softmax = LocalSoftmax(options, self.features, self.rows, self.target, self.product_dtype)
        statistics = self.softmax.statistics.unsqueeze(0)
        statistics = collectives.all_gather(statistics) if options.model_parallel else statistics
        margins = margin.fixed_margins(options)
        if self.adaptive:
            margins = self._seen(self.adaptive.margins.transpose([1, 0])).transpose([1, 0])
        self.margin = margin.margin_loss(options, statistics, self.shard_rank, margins)

        losses = self.margin.losses if options.model_parallel else collectives.all_gather(self.margin.losses)
        if device.current().is_asynchronous:
            # Raising would wait for the device in every step; a NaN loss skips the step instead.
            valid = sampler.in_range(self.sample.labels, options.num_classes)
            losses = paddle.where(valid, losses, paddle.full([1], float("nan")))
        self._mean = losses.mean()
        # An op of its own: the caller's handle outlives the passes, and differentiation can stop here.
        self.loss = paddle.assign(self._mean)
        self.loss.stop_gradient = False

    def backward(self, by_loss: Value) -> Value:
        """Emit the gradient of the sampled rows (`by_rows`), and return that of this rank's `own_features`.

        By hand, since Paddle silently passes no gradient through a collective.
        """
        labels = self.sample.labels
        batch = paddle.numel(labels).astype("float32") if labels.shape[0] == -1 else labels.shape[0]
        self.by_statistics = self.margin.slopes * (by_loss / batch)
        self.by_features, self.by_rows = self.softmax.backward(self.by_statistics)
        return (
            collectives.sum_of_own_part(self.by_features) if self.options.model_parallel else self.by_features
        )

    def rounding_key(self) -> Value:
        """This step's random stream for storing centres in bfloat16."""
        stream = hashing.stream(self.options.seed, hashing.Purpose.ROUNDING, self.shard_rank)
        return hashing.hashed(hashing.integer(stream), self.step)

    def detach_loss(self) -> None:
        """Make `loss` a leaf of automatic differentiation."""
        self._mean.stop_gradient = True

    def _create_table(self) -> Value:
        options = self.options

        def initializer(*_: Any) -> Value:
            return start_values(self.classes, options.width, options.seed, paddle.float32)

        with ir.appending_to(paddle.static.default_main_program()):
            table = paddle.pir.core.create_parameter(
                "float32",
                [len(self.classes), options.width],
                paddle.utils.unique_name.generate(TABLE_NAME),
                initializer=initializer,
                optimize_attr={"learning_rate": float(options.center_lr_scale)},
            )
        table.is_distributed = options.model_parallel
        return table

    def _draw_sample(self, labels: Value) -> None:
        options, counter = self.options, hashing.create_counter("sampler_step")
        # Right behind the labels: their exchange and the sampling need not wait for the backbone.
        ops = paddle.static.default_main_program().global_block().ops
        following = ops[ops.index(labels.get_defining_op()) + 1 :]
        with ir.inserting_before(following[0]) if following else contextlib.nullcontext():
            labels = collectives.all_gather(collectives.of_equal_batch(sampler.flat_labels(labels)))
            if not device.current().is_asynchronous:
                sampler.require_in_range(labels, options.num_classes)
            self.step = hashing.count_run(counter)
            key = sampler.step_key(self.step, options.seed, self.shard_rank)
            self.sample = sampler.draw(labels, self.classes, options.quota(len(self.classes)), key)

    def _seen(self, per_image: Value) -> Value:
        """The part of a global batch that this rank's softmax works on."""
        return per_image if self.options.model_parallel else collectives.own_part(per_image)


def heads_of(program: Program) -> list[Any]:
    """The classifiers that were called in `program`."""
    return program.__dict__.setdefault("_plsc_heads", [])
