"""Recognising an ONNX graph as one of the face trainers' networks, with a place for every tensor."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx

from plsc.backbones import Architecture
from plsc.checkpoint.files import Tensors
from plsc.convert import recognising
from plsc.convert.onnx_layers import Layer, layers_of
from plsc.convert.parts import Part, Parts, Slot, fill, slots_of
from plsc.errors import UserError
from plsc.settings.values import Size

_FIRST_SHORTCUT = "body.2.0.shortcut.conv"


@dataclass(frozen=True)
class KnownNetwork:
    architecture: Architecture
    tensors: Tensors
    parts: Parts

    @classmethod
    def of(
        cls, model: onnx.ModelProto, skipped: Sequence[onnx.NodeProto], size: Size | None
    ) -> "KnownNetwork | None":
        """The network, or None. Paddle is imported to compare shapes only if the layers fit a face model."""
        try:
            layers, tensors = layers_of(model, skipped)
            usual = _recognise(layers, tensors)
            architecture = replace(usual, image_size=size or usual.image_size)
            found = cls(architecture, tensors, partial(_parts, layers, tensors))
            fill(found.architecture, found.parts, tensors)
        except UserError:
            return None
        return found

    @property
    def preset(self) -> str | None:
        """Its trainer's preprocessing. The one with squeeze-excitation exists in both colour orders."""
        if self.architecture.backbone.endswith("_SE"):
            return None
        slots = slots_of(self.architecture)
        parts = dict(zip((slot.key for slot in slots), self.parts(slots), strict=True))
        is_adafaces = _FIRST_SHORTCUT in parts and not parts[_FIRST_SHORTCUT].names
        return "adaface" if is_adafaces else "insightface"


def _weight_shapes(layers: list[Layer], tensors: Tensors, kind: str) -> list[tuple[int, ...]]:
    shapes = []
    for layer in layers:
        if layer.kind == kind:
            shape = tensors[layer.names["weight"]].shape
            shapes.append(shape[::-1] if layer.transposed else shape)
    return shapes


def _recognise(layers: list[Layer], tensors: Tensors) -> Architecture:
    convs = _weight_shapes(layers, tensors, "conv")
    linears = _weight_shapes(layers, tensors, "linear")
    if any(len(shape) != 2 for shape in linears) or any(len(shape) != 4 for shape in convs):
        raise UserError("it has layers of other dimensions than ours")
    prelus = sum(each.kind == "prelu" for each in layers)
    if linears and layers[0].kind == "positions":
        tokens, width = tensors[layers[0].names["positions"]].shape[-2:]
        return recognising.vit(width, (len(linears) - 2) // 4, tokens, linears[-1][1])
    if not prelus or not convs:
        raise UserError("it is no IResNet, MobileFaceNet or ViT")
    if depthwise := [shape for shape in convs if shape[1] == 1]:
        embedding_size = linears[-1][1] if linears else convs[-1][0]
        return recognising.mobile(convs[0][0], depthwise[-1][-1], embedding_size)
    squeezes = any(shape[0] * 16 == shape[1] for shape in convs)
    features, embedding_size = linears[-1] if linears else (0, 1)
    return recognising.iresnet(prelus - 1, features, embedding_size, squeezes)


def _parts(layers: list[Layer], tensors: Tensors, slots: Sequence[Slot]) -> Iterator[Part]:
    pending = deque(layers)
    previous = ""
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
        if was_merged or (slot.key == _FIRST_SHORTCUT and not is_pointwise):
            yield Part()
        elif layer and (kind == slot.kind or (slot.kind == "linear" and is_pointwise)):
            yield Part(pending.popleft().names, layer.transposed or kind == "conv", layer.epsilon)
        else:
            raise UserError(f"it has no {slot.kind} for our {slot.key}")
