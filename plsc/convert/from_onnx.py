"""ONNX models of the known families. Names mean little there, so the result is run beside the original."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from plsc.backbones import Architecture
from plsc.checkpoint.files import Tensors
from plsc.convert import recognising
from plsc.convert.foreign import Foreign
from plsc.convert.onnx_layers import Layer, constants_of, layers_of
from plsc.convert.parts import Part, Slot
from plsc.data.decoding import MIDDLE_GREY
from plsc.errors import UserError
from plsc.options.values import image_size_of, sides

# Of an element of a unit embedding. Another network differs by a hundred times as much.
_TOLERANCE = 1e-3


def open_onnx(path: Path) -> Foreign:
    try:
        model = onnx.load(path)
        layers, tensors = layers_of(model)
        architecture = _recognise(layers, tensors)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except Exception as error:  # Those of protobuf and onnx have no narrower base.
        raise UserError(f"{path} is not an ONNX model, or it is damaged ({error!s:.120})") from None
    image = next(
        each for each in model.graph.input if each.name not in {held.name for held in model.graph.initializer}
    )
    size = [each.dim_value for each in image.type.tensor_type.shape.dim[2:]]
    if len(size) == 2 and all(size):
        architecture = replace(architecture, image_size=image_size_of(size))
    levels: dict[str, Any] = _own_normalisation(model, image.name)
    architecture, check = replace(architecture, **levels), partial(_check, image.name, bool(levels))
    is_adaface = architecture.backbone.startswith("Fres") and any(
        node.op_type == "MaxPool" for node in model.graph.node
    )
    parts = partial(_parts, layers, tensors)
    return Foreign(
        path, "AdaFace" if is_adaface else "ONNX", architecture, tensors, parts, (), is_adaface, check
    )


def _recognise(layers: list[Layer], tensors: Tensors) -> Architecture:
    convs, linears = (
        [
            tensors[each.names["weight"]].shape[:: -1 if each.transposed else 1]
            for each in layers
            if each.kind == kind
        ]
        for kind in ("conv", "linear")
    )
    prelus = sum(each.kind == "prelu" for each in layers)
    if linears and layers[0].kind == "positions":
        tokens, width = tensors[layers[0].names["positions"]].shape[-2:]
        return recognising.vit(width, (len(linears) - 2) // 4, tokens, linears[-1][1])
    if not prelus or not convs:
        raise UserError(
            f"the network is unknown: it has {len(convs)} convolutions, and is no IResNet, "
            "MobileFaceNet or ViT"
        )
    if depthwise := [shape for shape in convs if shape[1] == 1]:
        return recognising.mobile(convs[0][0], depthwise[-1][-1], linears[-1][1] if linears else convs[-1][0])
    squeezes = any(shape[0] * 16 == shape[1] for shape in convs)
    features, embedding_size = linears[-1] if linears else (0, 1)
    return recognising.iresnet(prelus - 1, features, embedding_size, squeezes)


def _own_normalisation(model: onnx.ModelProto, image: str) -> dict[str, tuple[float, ...]]:
    """A model that comes from MXNet takes raw pixels, subtracts their mean, and multiplies."""
    constants, found = constants_of(model), {}
    for node in model.graph.node:
        if node.input[:1] != [image]:
            continue
        if node.op_type in ("Sub", "Mul", "Div") and node.input[1] in constants:
            values = constants[node.input[1]].astype(np.float64).ravel()
            name = "input_mean" if node.op_type == "Sub" else "input_std"
            found[name] = tuple((1 / values if node.op_type == "Mul" else values).tolist())
        elif node.op_type not in ("Identity", "Cast"):
            break
        image = node.output[0]
    return found if len(found) == 2 else {}


def _parts(layers: list[Layer], tensors: Tensors, slots: Sequence[Slot]) -> Iterator[Part]:
    pending, previous = deque(layers), ""
    for slot in slots:
        layer = pending[0] if pending else None
        kind = layer and layer.kind
        is_pointwise = layer and kind == "conv" and tensors[layer.names["weight"]].shape[2:] == (1, 1)
        was_merged = (
            slot.kind == "norm"
            and previous in ("conv", "linear")
            and not (layer and kind == "norm" and layer.follows_directly)
        )
        previous = "" if slot.key.endswith("excite") else slot.kind  # No norm follows a squeeze-excitation.
        if was_merged or (slot.key == "body.2.0.shortcut.conv" and not is_pointwise):
            yield Part()
        elif layer and (kind == slot.kind or (slot.kind == "linear" and is_pointwise)):
            yield Part(pending.popleft().names, layer.transposed or kind == "conv", layer.epsilon)
        else:
            found = f"the {kind} of {next(iter(layer.names.values()))}" if layer else "its end"
            raise UserError(f"the {slot.kind} for our {slot.key} is missing: the model has {found} there")


def _check(image: str, normalises: bool, model: Foreign, weights: Tensors) -> None:
    import onnxruntime

    from plsc import device
    from plsc.backbones.embedder import WeightsEmbedder

    architecture = model.architecture
    images = (
        np.random.default_rng(0).uniform(-1, 1, (1, 3, *sides(architecture.image_size))).astype(np.float32)
    )
    with device.current().true_float32():
        ours = WeightsEmbedder(architecture, weights)(images)[0]
    is_bgr = model.is_bgr or architecture.channel_order == "BGR"
    pixels = (images[:, ::-1] if is_bgr else images) * MIDDLE_GREY + MIDDLE_GREY
    mean, std = (np.reshape(each, (-1, 1, 1)) for each in (architecture.input_mean, architecture.input_std))
    is_half = any(each.dtype == np.float16 for each in model.tensors.values())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model.path, options, ["CPUExecutionProvider"])
        declared = session.get_inputs()[0]
        fed = (pixels if normalises else (pixels - mean) / std).astype(
            "f2" if "16" in declared.type else "f4"
        )
        batch = declared.shape[0] if isinstance(declared.shape[0], int) else 1
        theirs = session.run(None, {image: fed.repeat(batch, 0)})[0][0].astype(np.float32).ravel()
    except Exception as error:  # onnxruntime's errors have no narrower base.
        raise UserError(
            f"{model.path} does not run, so its conversion cannot be checked: {error!s:.300}"
        ) from None
    difference = np.abs(ours / np.linalg.norm(ours) - theirs / np.linalg.norm(theirs)).max()
    if not difference <= _TOLERANCE * (10 if is_half else 1):
        raise UserError(
            f"{model.path}: the network is unknown: it has the tensors of {architecture.backbone}, but its "
            f"embeddings differ from that network's by {difference:.1e}"
        )
