"""Runs an ONNX model once, to learn each tensor's shape and each value that does not depend on the images."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner

from plsc.checkpoint.files import Tensors
from plsc.convert.onnx_files import open_session

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Probed:
    """The nodes that lead from the images to the first output, and what they read."""

    nodes: list[onnx.NodeProto]
    constants: Tensors
    shapes: dict[str, Shape]  # of the nodes' results


def without_branches(model: onnx.ModelProto, feed: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """A copy with its functions inlined, and with the taken branch in place of each `If` on shapes alone."""
    plain = onnx.inliner.inline_local_functions(model) if model.functions else _copy(model)
    while True:
        varying = {name for node in varying_nodes(plain, feed) for name in node.output}
        nodes = list(plain.graph.node)
        at = next((at for at, n in enumerate(nodes) if n.op_type == "If" and n.input[0] not in varying), None)
        if at is None:
            return plain
        (condition,) = _values(plain, feed, nodes[at].input, []).values()
        branch = onnx.helper.get_node_attr_value(nodes[at], "then_branch" if condition else "else_branch")
        ends = zip(branch.output, nodes[at].output, strict=True)
        nodes[at : at + 1] = [
            *branch.node,
            *(onnx.helper.make_node("Identity", [a.name], [b]) for a, b in ends),
        ]
        plain.graph.initializer.extend(branch.initializer)
        del plain.graph.node[:]
        plain.graph.node.extend(nodes)


def varying_nodes(model: onnx.ModelProto, images: Iterable[str]) -> list[onnx.NodeProto]:
    """Those whose results depend on the images' values. A node with a graph inside may read anything."""
    varying = set(images)
    nodes = []
    for node in model.graph.node:
        has_graph = any(each.HasField("g") for each in node.attribute)
        reads = node.input[:1] if node.op_type == "CastLike" else node.input
        if has_graph or (varying.intersection(reads) and node.op_type not in ("Shape", "Size")):
            varying.update(node.output)
            nodes.append(node)
    return nodes


def needed_nodes(model: onnx.ModelProto, images: Iterable[str]) -> list[onnx.NodeProto]:
    needed = {model.graph.output[0].name}
    nodes = []
    for node in reversed(varying_nodes(model, images)):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def probe(model: onnx.ModelProto, feed: Mapping[str, np.ndarray]) -> Probed:
    nodes = needed_nodes(model, feed)
    results = [name for node in nodes for name in node.output if name]
    read = {name for node in nodes for name in node.input if name} - {*results, *feed}
    values = _values(model, feed, sorted(read), results)
    shapes = {name: tuple(values.pop(name).tolist()) for name in results}
    return Probed(nodes, values, shapes)


def _values(
    model: onnx.ModelProto, feed: Mapping[str, np.ndarray], whole: Iterable[str], shapes: Iterable[str]
) -> Tensors:
    """The tensors that `whole` names, and the shapes of those that `shapes` names."""
    asked = dict.fromkeys(whole, "Identity") | dict.fromkeys(shapes, "Shape")
    model = _copy(model)
    for name, op in asked.items():
        model.graph.node.append(onnx.helper.make_node(op, [name], [f"probed {name}"]))
        model.graph.output.append(onnx.ValueInfoProto(name=f"probed {name}"))
    with tempfile.TemporaryDirectory() as folder:  # In one piece, a model cannot exceed 2 GB.
        file = Path(folder, "model.onnx")
        onnx.save(model, file, save_as_external_data=True, location="weights")
        values = open_session(file, optimises=False).run([f"probed {name}" for name in asked], dict(feed))
    return dict(zip(asked, values, strict=True))


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy
