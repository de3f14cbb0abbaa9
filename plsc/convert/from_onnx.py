"""ONNX models: as the network of ours that they are, or else translated.

Only the former can be exported to arcface_torch. Either way, the result is run beside the original.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from plsc.backbones import Architecture
from plsc.checkpoint.files import Tensors
from plsc.convert import recognising
from plsc.convert.foreign import Check, Foreign
from plsc.convert.onnx_files import load_onnx, open_session
from plsc.convert.onnx_input import OnnxInput
from plsc.convert.onnx_layers import Layer, constants_of, layers_of
from plsc.convert.parts import Part, Slot
from plsc.convert.translation.translating import translate
from plsc.data import GeneratedIdentities
from plsc.declarations.values import shown_size
from plsc.errors import UserError
from plsc.evaluation.embedding import unit_rows

# Of an element of a unit embedding. Another network differs by a hundred times as much.
_TOLERANCE = 1e-3
_PICTURES = 3


def open_onnx(path: Path, given: Mapping[str, Any]) -> Foreign:
    model = load_onnx(path)
    image = OnnxInput.of(model, path, given)
    if image.fed.array:
        raise UserError(f"{path} takes arrays, and only models of images are translated: give its checkpoint")
    if given.get("image_size", image.fed.image_size) != image.fed.image_size:
        raise UserError(f"{path} takes only the image_size {shown_size(image.fed.image_size)}")
    check = partial(_check, image, any(each.dtype == np.float16 for each in constants_of(model).values()))
    with suppress(UserError, LookupError, ValueError):  # A graph may look like ours in any part.
        return _as_one_of_ours(path, model, image, check)
    try:
        foreign = Foreign(path, "ONNX", *translate(model, image), check=check)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    foreign.take(image.fed)
    return foreign


def _as_one_of_ours(path: Path, model: onnx.ModelProto, image: OnnxInput, check: Check) -> Foreign:
    layers, tensors = layers_of(model, image.normalisation.nodes)
    architecture = _recognise(layers, tensors)
    foreign = Foreign(path, "ONNX", architecture, tensors, partial(_parts, layers, tensors), check=check)
    foreign.take(image.of_the_network(architecture.image_size))
    foreign.backbone_weights()  # Names mean little, so only this shows that it is that network.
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
        raise UserError("it is no IResNet, MobileFaceNet or ViT")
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
            raise UserError(f"it has no {slot.kind} for our {slot.key}")


def _check(
    image: OnnxInput, is_half: bool, model: Foreign, weights: Tensors, images: np.ndarray | None
) -> None:
    from plsc.backbones.embedder import WeightsEmbedder
    from plsc.distributed.joining import device_for_inference

    if images is None:
        pictures = GeneratedIdentities(_PICTURES, 1).images
        images = pictures.readable(np.arange(_PICTURES), model.architecture.image_size, "area")[1]
    # A GPU may not have been chosen yet, when the file is opened.
    ours = WeightsEmbedder(model.architecture, weights, here=device_for_inference("cpu"))(images)
    batch = image.batch or 1
    try:
        session = open_session(model.path)
        groups = np.resize(images, (-(-len(images) // batch), batch, *images.shape[1:]))
        rows = np.concatenate([session.run(None, image.feed(group))[0] for group in groups])[: len(images)]
    except Exception as error:  # onnxruntime's errors have no narrower base.
        raise UserError(
            f"{model.path} does not run, so its conversion cannot be checked: {error!s:.300}"
        ) from None
    theirs = rows.astype(np.float32).reshape(len(rows), -1)
    difference = np.abs(unit_rows(ours) - unit_rows(theirs)).max() if ours.shape == theirs.shape else np.inf
    if not difference <= _TOLERANCE * (10 if is_half else 1):
        raise UserError(
            f"{model.path}: as {model.architecture.backbone}, its unit embeddings differ from "
            f"onnxruntime's by {difference:.1e}, so it cannot be converted"
        )
