"""The layers of an ONNX model that have weights, in the order of our slots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from plsc.checkpoint.files import Tensors
from plsc.convert.parts import EPSILON
from plsc.errors import UserError

# Each op's kind of slot, and the attribute that each of its inputs after the first stands for.
_LAYERS = {
    "Conv": ("conv", ("weight", "bias")),
    "BatchNormalization": ("norm", ("weight", "bias", "_mean", "_variance")),
    "PRelu": ("prelu", ("_weight",)),
    "Gemm": ("linear", ("weight", "bias")),
    "MatMul": ("linear", ("weight",)),
    "LayerNormalization": ("layer_norm", ("weight", "bias")),
    "Mul": ("layer_norm", ("weight",)),  # the end of one that older exporters spell out
}
_RESHAPES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_FOLDED = (*_RESHAPES, "Constant", "Transpose")


@dataclass
class Layer:
    kind: str
    names: dict[str, str]
    follows_directly: bool  # It takes the result of the layer before it, with no sum in between.
    transposed: bool = False
    epsilon: float = EPSILON


def layers_of(model: onnx.ModelProto, skipped: Sequence[onnx.NodeProto]) -> tuple[list[Layer], Tensors]:
    constants = constants_of(model)
    layers: list[Layer] = []
    ends: set[str] = set()  # names of the last layer's result
    for node in _in_order(model.graph, constants):
        if node in skipped:
            continue
        # Single numbers are epsilons and scales. The final check covers them.
        weights = [name for name in node.input if name in constants and _is_weight(constants[name], node)]
        follows = any(name in ends for name in node.input)
        settings: dict[str, Any] = {
            each.name: onnx.helper.get_attribute_value(each) for each in node.attribute
        }
        if weights and node.op_type == "Add" and constants[weights[0]].squeeze().ndim == 2:
            layers.insert(0, Layer("positions", {"positions": weights[0]}, False))
            continue
        if weights and node.op_type == "Add" and follows and _lacks_a_bias(layers[-1]):
            layers[-1].names["bias"] = weights[0]
        elif weights and node.op_type in _LAYERS:
            kind, attributes = _LAYERS[node.op_type]
            names = dict(zip(attributes, weights, strict=False))
            layers.append(
                Layer(kind, names, follows, bool(settings.get("transB")), settings.get("epsilon", EPSILON))
            )
        elif not (follows and node.op_type in _RESHAPES):
            continue
        ends = {node.output[0]}
    return layers, {name: constants[name] for layer in layers for name in layer.names.values()}


def _lacks_a_bias(layer: Layer) -> bool:
    return layer.kind != "prelu" and "bias" not in layer.names


def _is_weight(values: np.ndarray, node: onnx.NodeProto) -> bool:
    return values.dtype.kind == "f" and (values.size > 3 or node.op_type not in ("Add", "Mul"))


def constants_of(model: onnx.ModelProto) -> Tensors:
    """The initializers, and all that follows from them alone."""
    known = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    opsets = {each.domain: each.version for each in model.opset_import}
    for node in model.graph.node:
        if node.op_type in _FOLDED and all(name in known for name in node.input):
            results = ReferenceEvaluator(node, opsets).run(None, {name: known[name] for name in node.input})
            known.update(zip(node.output, map(np.asarray, results), strict=True))
    return known


def _in_order(graph: onnx.GraphProto, constants: Tensors) -> Iterator[onnx.NodeProto]:
    """Each node after its inputs. The longer path comes first: a unit's branch, and then its shortcut."""
    nodes = list(graph.node)
    depths = dict[str, int]()
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name not in constants}
    for node in nodes:
        depth = max((depths.get(name, 0) for name in node.input), default=0)
        if node.op_type in _LAYERS:
            depth += 1
        depths.update(dict.fromkeys(node.output, depth))
    if graph.output[0].name not in makers:
        raise UserError("no node makes its output from the image")
    pending = [makers[graph.output[0].name]]
    done = set[int]()
    while pending:
        waiting = [name for name in nodes[pending[-1]].input if name in makers and makers[name] not in done]
        if waiting:
            pending.append(makers[max(waiting, key=depths.__getitem__)])
        else:
            done.add(pending[-1])
            yield nodes[pending.pop()]
        if len(pending) > len(nodes):
            raise UserError("its nodes form a circle")
