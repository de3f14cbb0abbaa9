"""From an ONNX model to the architecture and the weights of an `OnnxNet`."""

from typing import Any

import onnx

from plsc.backbones.registry import TRANSLATED, Architecture
from plsc.checkpoint.files import Tensors
from plsc.convert.onnx_input import OnnxInput
from plsc.convert.translation import probing
from plsc.convert.translation.node import Node, Unsupported
from plsc.convert.translation.ops import OPS
from plsc.convert.translation.steps import Steps, Varying
from plsc.errors import UserError, failing_as

_STANDARD = ("", "ai.onnx")


def translate(model: onnx.ModelProto, image: OnnxInput) -> tuple[Architecture, Tensors]:
    """The network takes what the graph takes, with the channels first."""
    examples = image.fed.examples(image.batch or 1)
    feed = image.feed(examples)
    with failing_as("it does not run"):
        model = probing.without_branches(model, feed)
    _refuse_unknown_ops(probing.needed_nodes(model, feed))
    with failing_as("it does not run"):
        probed = probing.probe(model, feed)
    opset = next(each.version for each in model.opset_import if each.domain in _STANDARD)

    steps = Steps(len(examples))
    start = Varying(0, examples.shape, examples.shape[1:])
    if image.is_channels_last:
        start = steps.transposed(start, [0, 2, 3, 1])
    values: dict[str, Any] = {**probed.constants, image.name: start, "": None}
    # The input's own scaling is part of how images are prepared, and does not train.
    scaling = {name for node in image.normalisation.nodes for name in node.output}
    for proto in probed.nodes:
        shapes = [probed.shapes[name] for name in proto.output if name]
        try:
            if missing := [name for name in proto.input if name not in values]:
                raise Unsupported(f"reads {missing[0]}, which is not the first result of its own op")
            with steps.freezing(proto.output[0] in scaling):
                made = OPS[proto.op_type](steps, Node(proto, [values[x] for x in proto.input], shapes, opset))
        except Unsupported as form:
            raise UserError(
                f"the op {proto.op_type} of {proto.output[0]} {form}, which is not translated"
            ) from None
        results = zip(proto.output, made if isinstance(made, list) else [made], shapes, strict=False)
        values |= {name: result.reshape(shape) for name, result, shape in results}

    output = values.get(model.graph.output[0].name)
    shape = output.shape if isinstance(output, Varying) else ()
    if len(shape) == 1 and steps.batch == 1:  # A Squeeze has dropped the batch.
        shape = (1, *shape)
    if len(shape) < 2 or shape[0] != steps.batch or shape[2:] not in ((), (1, 1)):
        raise UserError(
            f"its output must be one embedding for each image, but a batch of {steps.batch} gives the "
            f"shape {list(shape)}"
        )
    text = steps.text(values[model.graph.output[0].name].reshape(shape[:2]))
    return Architecture(TRANSLATED, shape[1], image.fed.image_size, translation=text), steps.tensors


def _refuse_unknown_ops(nodes: list[onnx.NodeProto]) -> None:
    kinds = {node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}" for node in nodes}
    if unknown := sorted(kinds - OPS.keys()):
        noun = "op" if len(unknown) == 1 else "ops"
        raise UserError(f"plsc cannot translate the {noun} {', '.join(unknown)}")
