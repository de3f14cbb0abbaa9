"""One rank's share of the softmax in built-in ops, forward and backward.

A rank boils its sample down to three statistics per image: the log-sum-exp of its negatives' logits, the
target's cosine (0 if another rank holds it), and the largest negative logit. Only these cross the ranks.
loss.py makes the loss of the first two, and the third tells the accuracy.
"""

from typing import Any

import numpy as np
import paddle

from passes import ir
from passes.ir import Value
from plsc import device
from plsc.distributed.hashing import integer
from plsc.head.options import HeadOptions

# As in kernels/head/formulas.h.
NO_LOGIT = -1e30
MIN_SQUARED_NORM = 1e-12


def inverse_norms(rows: Value) -> Value:
    return paddle.rsqrt(paddle.clip(paddle.dot(rows, rows), min=MIN_SQUARED_NORM))


def with_bias_input(features: Value, options: HeadOptions) -> Value:
    """Append the columns whose product with a centre adds its bias to the logit."""
    if not options.bias:
        return features
    added = np.eye(1, options.columns - options.embedding_size, dtype=np.float32) / (options.scale or 1)
    return paddle.concat([features, paddle.ones_like(features[:, :1].detach()) * ir.constant(added)], 1)


class LocalSoftmax:
    """`statistics` [3, batch] of `features` [batch, dim] against `rows` [sample, sub-centres * dim].

    The matrix products run in `product_dtype`; norms and sums are float32.
    """

    def __init__(
        self,
        options: HeadOptions,
        features: Value,
        rows: Value,
        target: Value,
        correction: Value | None,
        product_dtype: Any,
    ):
        self._options = options
        self._product_dtype = product_dtype
        several = options.sub_centers > 1
        self._centers = rows.reshape([-1, options.columns]) if several else rows
        self._factors = ir.cast(features, product_dtype), ir.cast(self._centers, product_dtype)
        self._owned = (target >= integer(0)).astype("float32").unsqueeze(1)
        self._column = paddle.maximum(target, integer(0)).unsqueeze(1)

        cosines = self._product(*self._factors, transpose_y=True)
        if options.normalize:
            # Scaling the products spares a normalised copy of the sample.
            self._inverse_norms = inverse_norms(self._centers)
            cosines = cosines * self._inverse_norms
        self._cosines = cosines
        if several:
            by_class = cosines.reshape([0, -1, options.sub_centers])
            self._nearest = by_class.argmax(2, keepdim=True)
            cosines = paddle.take_along_axis(by_class, self._nearest, 2, broadcast=False).squeeze(2)
        target_cosine = paddle.take_along_axis(cosines, self._column, 1, broadcast=False) * self._owned

        self._unfiltered = None
        if options.interclass_filtering_threshold:
            self._unfiltered = (cosines <= options.interclass_filtering_threshold).astype("float32")
            cosines = cosines * self._unfiltered
        logits = self._add_at_target(cosines * options.scale, self._owned * NO_LOGIT)
        top = logits.max(1, keepdim=True).detach()
        if correction is not None:
            places = paddle.arange(paddle.shape(rows)[0], dtype="int64")
            logits = logits + (places >= correction[:1].astype("int64")).astype("float32") * correction[1:]
        self._exponentials = paddle.exp(logits - top)
        self._total = self._exponentials.sum(1, keepdim=True)
        columns = paddle.concat([top + paddle.log(self._total), target_cosine, top], 1)
        self.statistics = columns.transpose([1, 0])

    def backward(self, by_statistics: Value) -> tuple[Value, Value]:
        """The gradients of the features and of the rows.

        Written out, because automatic differentiation makes twice the passes over sample-sized tensors.
        """
        options = self._options
        features, centers = self._factors
        by_negatives, by_target = paddle.split(by_statistics.transpose([1, 0]), 2, axis=1)
        by_cosines = self._exponentials * (by_negatives * options.scale / self._total)
        if self._unfiltered is not None:
            by_cosines = by_cosines * self._unfiltered
        by_cosines = self._add_at_target(by_cosines, by_target * self._owned)
        if options.sub_centers > 1:
            is_nearest = self._nearest == paddle.arange(options.sub_centers, dtype="int64")
            by_cosines = (by_cosines.unsqueeze(2) * is_nearest.astype("float32")).flatten(1)

        by_products = by_cosines * self._inverse_norms if options.normalize else by_cosines
        factor = ir.cast(by_products, self._product_dtype)
        by_features = self._product(factor, centers)
        by_centers = self._product(factor, features, transpose_x=True)
        if options.normalize:
            along = (by_products * self._cosines).sum(0) * self._inverse_norms
            by_centers = by_centers - self._centers * along.unsqueeze(1)
        if options.sub_centers > 1:
            by_centers = by_centers.reshape([-1, options.width])
        return by_features, by_centers

    def _product(self, left: Value, right: Value, **transposes: bool) -> Value:
        if device.current().planned_half:
            left = left.astype("float32")
            right = right.astype("float32")
        return ir.cast(paddle.matmul(left, right, **transposes), paddle.float32)

    def _add_at_target(self, matrix: Value, values: Value) -> Value:
        return paddle.put_along_axis(matrix, self._column, values, 1, "add", broadcast=False)
