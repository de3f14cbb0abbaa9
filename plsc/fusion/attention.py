"""Self-attention as `plsc.backbones.vit.Attention` writes it.

before:   add bias -> reshape -> transpose -> split -> scale -> matmul -> softmax -> matmul
          -> transpose -> reshape
on a CPU: plsc_attention, whose gradient is plsc_attention_backward
on a GPU: add bias -> reshape -> split -> Paddle's flash_attn -> reshape
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import paddle

from passes import ir
from passes.ir import Operation, Value
from plsc.fusion import matching, tokens
from plsc.fusion.matching import Fusion, Graph, Left, Replaced, gradient_of
from plsc.kernels import operators

_HEADS_FIRST = [0, 2, 1, 3]
_MOST_FLASH_DEPTH = 128


@dataclass(frozen=True)
class _Attention:
    ops: list[Operation]  # from one transpose to the other
    heads: Value  # [images, tokens, 3 * heads, depth]
    scale: float

    @property
    def mixed(self) -> Value:
        return self.ops[-1].result(0)


def find(graph: Graph) -> Iterator[Fusion | Left]:
    for softmax in graph.ops("softmax"):
        if found := _match(graph, softmax):
            yield _native(graph, found) if graph.here.kind == "CPU" else _flash(graph, found)


def _match(graph: Graph, softmax: Operation) -> _Attention | None:
    logits = graph.inner_producer(softmax.operand_source(0), "matmul")
    mixing = graph.sole_reader(softmax.result(0), "matmul")
    if not (logits and mixing and softmax.attrs()["axis"] in (-1, 3) and softmax.result(0).ndim == 4):
        return None
    scale = graph.inner_producer(logits.operand_source(0), "scale")
    back = graph.sole_reader(mixing.result(0), "transpose")
    if not (scale and back and _flips(logits) == (False, True) and _flips(mixing) == (False, False)):
        return None
    thirds = scale.operand_source(0), logits.operand_source(1), mixing.operand_source(1)
    parts = graph.inner_producer(thirds[0], "split")
    if not parts or parts.num_results() != 3 or any(map(graph.why_needed, thirds)):
        return None
    if not all(third.is_same(part) for third, part in zip(thirds, parts.results(), strict=True)):
        return None
    split = parts.operand_source(0).get_defining_op()
    if ir.kind(split) != "split_with_num" or ir.literal(split.operand_source(1)) != 1:
        return None
    front = graph.inner_producer(split.operand_source(0), "transpose")
    if not front or front.attrs()["perm"] != _HEADS_FIRST or back.attrs()["perm"] != _HEADS_FIRST:
        return None
    heads = front.operand_source(0)
    factor = ir.literal(scale.operand_source(1))
    if factor is None or factor <= 0 or scale.attrs()["bias"] or -1 in heads.shape[1:]:
        return None
    inner = [*thirds, *(op.result(0) for op in (front, scale, logits, softmax, mixing))]
    if any(value.stop_gradient != heads.stop_gradient for value in inner):
        return None
    return _Attention([front, split, parts, scale, logits, softmax, mixing, back], heads, factor)


def _flips(matmul: Operation) -> tuple[bool, bool]:
    return matmul.attrs()["transpose_x"], matmul.attrs()["transpose_y"]


def _flash(graph: Graph, found: _Attention) -> Fusion | Left:
    depth = found.heads.shape[-1]
    if found.heads.dtype not in matching.HALF_TYPES and not graph.here.planned_half:
        return Left("attention(s)", "Paddle's fused attention takes only half precision")
    if (
        depth % matching.PACK
        or depth > _MOST_FLASH_DEPTH
        or not math.isclose(found.scale, depth**-0.5, rel_tol=1e-6)
    ):
        return Left("attention(s)", "Paddle's fused attention does not take heads of this size or scale")

    def write() -> Replaced:
        # No seed, mask, dropout or causality. Paddle's function of this name may choose another op.
        results = ir.ops.flash_attn(*found.heads.split(3, axis=2), None, None, 0.0, False, False, False, "")
        return [(found.mixed, results[0])]

    return Fusion(found.ops, found.ops[-1], write)


def _native(graph: Graph, found: _Attention) -> Fusion | Left:
    images, count, thirds, depth = found.heads.shape
    before = graph.inner_producer(found.heads, "reshape")
    after = graph.sole_reader(found.mixed, "reshape")
    if (
        before is None
        or after is None
        or before.operand_source(0).shape != [images, count, thirds * depth]
        or after.result(0).shape != [images, count, thirds // 3 * depth]
    ):
        return Left("attention(s)", "its input and its output are not [images, tokens, width]")
    if found.heads.dtype != paddle.float32:
        return Left("attention(s)", "the kernels take float32")
    branch = tokens.Branch(graph, before.operand_source(0))
    bias = branch.take("add", tokens.is_row)

    def write() -> Replaced:
        x = ir.cast(branch.value, paddle.float32)
        (output,) = graph.here.call("attention", input=x, bias=bias, heads=thirds // 3, scale=found.scale)
        return [(after.result(0), output)]

    return Fusion([*branch.ops, before, *found.ops, after], after, write)


@gradient_of("attention")
def _differentiate(op: Operation, given: dict[str, Any], by_results: list[Value | None]) -> dict[str, Value]:
    by_input, by_bias = operators.call_beside(op, "attention_backward", **given, by_output=by_results[0])
    return {"input": by_input, "bias": by_bias}
