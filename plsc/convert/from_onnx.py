"""ONNX models of the known families. Names mean little there, so the result is run beside the original."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from plsc.backbones import Architecture
from plsc.checkpoint.files import Tensors
from plsc.convert import recognising
from plsc.convert.foreign import Foreign
from plsc.convert.onnx_files import load_onnx, open_session
from plsc.convert.onnx_input import OnnxInput
from plsc.convert.onnx_layers import Layer, layers_of
from plsc.convert.parts import Part, Slot
from plsc.data.images.decoding import preprocess
from plsc.declarations.values import sides
from plsc.errors import UserError

# Of an element of a unit embedding. Another network differs by a hundred times as much.
_TOLERANCE = 1e-3


def open_onnx(path: Path, given: Mapping[str, Any]) -> Foreign:
    model = load_onnx(path)
    image = OnnxInput.of(model, path, given)
    try:
        layers, tensors = layers_of(model, image.normalisation.nodes)
        architecture = _recognise(layers, tensors)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    foreign = Foreign(path, "ONNX", architecture, tensors, partial(_parts, layers, tensors))
    foreign.take(image.of_the_network(architecture.image_size))
    foreign.check = partial(_check, image)
    return foreign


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


def _check(image: OnnxInput, model: Foreign, weights: Tensors) -> None:
    from plsc import device
    from plsc.backbones.embedder import WeightsEmbedder

    architecture = model.architecture
    pixels = np.random.default_rng(0).integers(0, 256, (1, *sides(architecture.image_size), 3), np.uint8)
    images = preprocess(pixels)
    with device.current().true_float32():
        ours = WeightsEmbedder(architecture, weights)(images)[0]
    is_half = any(each.dtype == np.float16 for each in model.tensors.values())
    try:
        fed = image.feed(images.repeat(image.batch or 1, 0))
        theirs = open_session(model.path).run(None, fed)[0][0].astype(np.float32).ravel()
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
