"""From each image's two statistics to its loss, through a margin that is any function of cosine and norm."""

import functools

import paddle

from passes import ir
from passes.gradients import differentiate
from passes.ir import Value
from plsc.distributed import collectives
from plsc.errors import UserError
from plsc.head import margins
from plsc.head.options import HeadOptions

# A margin never sees a cosine of 1 or -1, where an angle's derivative is infinite.
_LARGEST_COSINE = 1 - 2**-24


class MarginLoss:
    """`losses` [batch] from every shard's `negatives` [shards, batch], and `cosine` and `norm` [batch]."""

    def __init__(self, options: HeadOptions, negatives: Value, cosine: Value, norm: Value) -> None:
        self._scale = float(options.scale or 0)
        self._sources = [cosine, paddle.assign(norm)]
        self._inputs = [paddle.assign(source) for source in self._sources]
        cosine, norm = self._inputs
        cosine.stop_gradient = False
        norm.stop_gradient = False
        function = options.loss
        if isinstance(function, str):
            preset = getattr(margins, function.lower(), margins.combined)
            function = functools.partial(preset, options=options)
        seen = paddle.clip(cosine, -_LARGEST_COSINE, _LARGEST_COSINE) if options.normalize else cosine
        with collectives.same_on_every_rank() as ops:
            result = function(seen, norm)
        self._results = _checked(result, cosine)
        if norm.use_empty():  # Erasing the unused norm also removes its exchange between the ranks.
            ir.erase([self._inputs.pop().get_defining_op()])
        # What the margin remembers, to be put back when a step is skipped.
        self.state = [op.operand_source(1) for op in ops if ir.kind(op) == "assign_out_"]
        own = {op.id() for op in ops if op.name() not in ir.VARIABLES}
        self._reads_more = any(
            not (value.stop_gradient or value.is_same(seen) or value.is_same(norm))
            for op in ops
            for value in op.operands_source()
            if value.initialized() and value.get_defining_op().id() not in own
        )

        logit = self._results[0] * self._scale
        negatives = negatives.astype("float64")
        top = paddle.maximum(negatives.max(0), logit).detach()
        shares = paddle.exp(negatives - top)
        total = shares.sum(0) + paddle.exp(logit - top)
        self._shares = (shares / total).detach()
        self.losses = sum(self._results[1:], paddle.log(total) + top - logit).astype("float32")

    def backward(self, shard: int, by_each: Value) -> tuple[Value, Value | None, Value | None]:
        """From the gradient of each loss, return the gradients of this shard's statistics and of the norm.

        The third result is a term whose gradient is that of anything else that the margin reads, such as
        a parameter of its own.
        """
        by_logit = self._shares.sum(0) * -self._scale
        upstream = [by_logit, *map(paddle.ones_like, self._results[1:])]
        for source in self._sources:  # Otherwise Paddle would go on through the whole backbone.
            source.stop_gradient = True
        found = differentiate(self._results, self._inputs, upstream)
        if found[0] is None:
            raise UserError("the margin passes no gradient to the cosine, so nothing would be learnt")
        by_statistics = paddle.stack([self._shares[shard].astype("float32"), found[0]]) * by_each
        by_norm = found[1] * by_each if len(found) > 1 and found[1] is not None else None
        if not self._reads_more:
            return by_statistics, by_norm, None
        rest = (paddle.stack(self._results) * paddle.stack(upstream).detach()).sum(0)
        return by_statistics, by_norm, (rest.astype("float32") * by_each).sum()


def _checked(result: object, cosine: Value) -> list[Value]:
    results = list(result) if isinstance(result, tuple) and len(result) == 2 else [result]
    for each in results:
        if not isinstance(each, paddle.pir.Value) or each.shape != cosine.shape:
            raise UserError(
                f"a margin must return one number for each image, {list(cosine.shape)}, or a pair of such, "
                f"not {list(each.shape) if hasattr(each, 'shape') else type(each).__name__}"
            )
    return [ir.cast(each, paddle.float64) for each in results]
