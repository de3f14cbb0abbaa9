"""The best classes for some features, among all ranks' centres, a block of classes at a time."""

import math
from typing import NamedTuple

import paddle

from passes import ir
from passes.ir import Value
from passes.lazy.reading import read_current_rows
from passes.lazy.table import CurrentRows, LazyRows
from plsc.distributed import collectives
from plsc.distributed.hashing import integer
from plsc.head import softmax
from plsc.head.store import CenterStore

_BLOCK_CLASSES = 1 << 14
_MOST_BLOCKS = 256


class Prediction(NamedTuple):
    """Each is [batch, k], the best first."""

    classes: Value
    logits: Value
    probabilities: Value  # by the softmax over all classes


def predict(store: CenterStore, features: Value, k: int) -> Prediction:
    options = store.options
    program = paddle.static.default_main_program()
    name = store.tables["centers"]
    if store.lazy:  # The user's own ops may read the centres too.
        read_current_rows(program, store.lazy)
    count = len(store.classes)
    lazy = LazyRows(store.lazy, program) if store.lazy else None
    table = ir.variables(program).get(name)
    if table is None:
        table = ir.declare_variable(program, name, [count, options.width], options.center_dtype)
    if options.normalize:
        features = features * softmax.inverse_norms(features).unsqueeze(1)
    features = softmax.with_bias_input(features, options) * options.scale
    if options.model_parallel:
        features = collectives.all_gather(collectives.of_equal_batch(features))

    # A shard may hold fewer than k classes.
    logits = [paddle.tile(paddle.full_like(features[:, :1], -math.inf), [1, k])]
    classes = [paddle.zeros_like(logits[0], "int64")]
    totals = []
    size = max(_BLOCK_CLASSES, math.ceil(count / _MOST_BLOCKS))
    for start in range(0, count, size):
        length = min(size, count - start)
        stop = start + length
        rows = CurrentRows(lazy, paddle.arange(start, stop)).weights if lazy else table[start:stop]
        centers = rows.astype("float32").reshape([-1, options.columns])
        block = paddle.matmul(features, centers, transpose_y=True)
        if options.normalize:
            block = block * softmax.inverse_norms(centers)
        if options.sub_centers > 1:
            block = block.reshape([0, length, options.sub_centers]).max(2)
        best, places = paddle.topk(block, min(k, length))
        logits.append(best)
        classes.append(places + integer(store.classes.start + start))
        totals.append(_log_sum(block, best[:, :1]))
    found = _best(k, paddle.concat(logits, 1), paddle.concat(classes, 1), paddle.concat(totals, 1))
    if options.model_parallel:
        found = _best(k, *map(_of_all_ranks, found))
    if lazy:
        lazy.lazy.vouch_for(program)
    best, chosen, total = found
    return Prediction(chosen, best, paddle.exp(best - total))


def _best(k: int, logits: Value, classes: Value, totals: Value) -> tuple[Value, Value, Value]:
    best, places = paddle.topk(logits, k)
    chosen = paddle.take_along_axis(classes, places, 1, broadcast=False)
    return best, chosen, _log_sum(totals, best[:, :1])


def _log_sum(logits: Value, top: Value) -> Value:
    return top + paddle.log(paddle.exp(logits - top).sum(1, keepdim=True))


def _of_all_ranks(columns: Value) -> Value:
    """This rank's rows, with every rank's columns side by side."""
    return collectives.own_part(collectives.all_gather(columns.transpose([1, 0])).transpose([1, 0]))
