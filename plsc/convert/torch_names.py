"""What arcface_torch and AdaFace call each of our layers."""

import re
from collections.abc import Iterator, Sequence

from plsc.backbones import Architecture
from plsc.checkpoint.files import Tensors
from plsc.convert import recognising
from plsc.convert.parts import Part, Slot
from plsc.convert.recognising import count, shape_of

TORCH_ATTRIBUTES = {"_mean": "running_mean", "_variance": "running_var", "_weight": "weight"}
_UNIT = re.compile(r"body\.(\d+)\.(\d+)\.(.*)")

# Inside a unit of an IResNet: our name, arcface_torch's and AdaFace's.
_UNIT_LAYERS = {
    "branch.0": ("bn1", "res_layer.0"),
    "branch.1.conv": ("conv1", "res_layer.1"),
    "branch.1.norm": ("bn2", "res_layer.2"),
    "branch.2": ("prelu", "res_layer.3"),
    "branch.3.conv": ("conv2", "res_layer.4"),
    "branch.3.norm": ("bn3", "res_layer.5"),
    "branch.4.squeeze": ("", "res_layer.se_block.fc1"),
    "branch.4.excite": ("", "res_layer.se_block.fc2"),
    "shortcut.conv": ("downsample.0", "shortcut_layer.0"),
    "shortcut.norm": ("downsample.1", "shortcut_layer.1"),
}
_END_LAYERS = {
    "body.0.conv": ("conv1", "input_layer.0"),
    "body.0.norm": ("bn1", "input_layer.1"),
    "body.1": ("prelu", "input_layer.2"),
    "body.6": ("bn2", "output_layer.0"),
    "linear": ("fc", "output_layer.3"),
    "norm": ("features", "output_layer.4"),
}
_VIT_LAYERS = {
    "patches": "patch_embed.proj",
    "attention.0": "norm1",
    "attention.1.qkv": "attn.qkv",
    "attention.1.project": "attn.proj",
    "perceptron.0": "norm2",
    "perceptron.1": "mlp.fc1",
    "perceptron.3": "mlp.fc2",
    "embed.0": "norm",
    **{f"embed.{number + 2}": f"feature.{number}" for number in range(4)},
}
_VIT_EPSILON = 2e-5


def recognise_arcface_torch(tensors: Tensors) -> Architecture:
    if any(name.startswith("blocks.") for name in tensors):
        _, tokens, width = shape_of(tensors, "pos_embed", 3)
        embedding_size = shape_of(tensors, "feature.2.weight", 2)[0]
        return recognising.vit(width, count(r"blocks\.(\d+)", tensors), tokens, embedding_size)
    if any(name.startswith("conv_sep.") for name in tensors):
        first, last = (
            shape_of(tensors, f"{stem}.layers.0.weight", 4) for stem in ("layers.0", "features.layers.0")
        )
        return recognising.mobile(first[0], last[-1], shape_of(tensors, "features.layers.2.weight", 2)[0])
    embedding_size, features = shape_of(tensors, "fc.weight", 2)
    units = sum(count(rf"layer{stage}\.(\d+)", tensors) for stage in (1, 2, 3, 4))
    return recognising.iresnet(units, features, embedding_size)


def recognise_adaface(tensors: Tensors) -> Architecture:
    embedding_size, features = shape_of(tensors, "output_layer.3.weight", 2)
    squeezes = any(".se_block." in name for name in tensors)
    return recognising.iresnet(count(r"body\.(\d+)", tensors), features, embedding_size, squeezes)


def arcface_torch_parts(slots: Sequence[Slot]) -> Iterator[Part]:
    if slots[0].kind == "positions":
        yield from _vit_parts(slots)
    elif not any(_UNIT.fullmatch(slot.key) for slot in slots):
        yield from map(_part, slots, _mobile_names(slots))
    else:
        for slot in slots:
            unit = _UNIT.fullmatch(slot.key)
            if unit:
                name = f"layer{int(unit[1]) - 1}.{unit[2]}.{_UNIT_LAYERS[unit[3]][0]}"
            else:
                name = _END_LAYERS[slot.key][0]
            yield _part(slot, name, "bias" if slot.key == "linear" else "")


def adaface_parts(slots: Sequence[Slot]) -> Iterator[Part]:
    number = -1  # counts the units across the stages
    for slot in slots:
        if unit := _UNIT.fullmatch(slot.key):
            if unit[3] == "branch.0":
                number += 1
            # The first unit's shortcut pools over a window of one pixel, so it has no tensors.
            pools = number == 0 and unit[3].startswith("shortcut")
            yield Part() if pools else _part(slot, f"body.{number}.{_UNIT_LAYERS[unit[3]][1]}")
        elif slot.key == "norm":  # without scale or bias
            yield Part({own: f"output_layer.4.{TORCH_ATTRIBUTES[own]}" for own in ("_mean", "_variance")})
        else:
            yield _part(slot, _END_LAYERS[slot.key][1], "bias" if slot.key == "linear" else "")


def _part(slot: Slot, name: str, extra: str = "", **more: float) -> Part:
    attributes = filter(None, (*slot.shapes, extra))
    return Part({own: f"{name}.{TORCH_ATTRIBUTES.get(own, own)}" for own in attributes}, True, **more)


def _vit_parts(slots: Sequence[Slot]) -> Iterator[Part]:
    yield Part({"positions": "pos_embed"})
    for slot in slots[1:]:
        if slot.key.startswith("blocks"):
            block, inner = re.split(r"(?<=\d\.)", slot.key, maxsplit=1)
        else:
            block = ""
            inner = slot.key
        yield _part(slot, block + _VIT_LAYERS[inner], epsilon=_VIT_EPSILON)


def _mobile_names(slots: Sequence[Slot]) -> Iterator[str]:
    """Ours is one list of bottlenecks. Theirs keeps each strided bottleneck apart, and groups the others."""
    bottlenecks = len({slot.key.split(".")[1] for slot in slots if ".branch." in slot.key})
    groups = {15: (0, 4, 6, 2), 29: (2, 8, 12, 4)}[bottlenecks]

    def block(stem: str, layers: int = 3) -> list[str]:
        return [f"{stem}.layers.{number}" for number in range(layers)]

    def bottleneck(stem: str) -> list[str]:
        return block(f"{stem}.layers.0") + block(f"{stem}.layers.1") + block(f"{stem}.layers.2", 2)

    yield from block("layers.0")
    for stage, size in enumerate(groups):
        if stage:
            yield from bottleneck(f"layers.{2 * stage}")
        elif not size:
            yield from block("layers.1")
        for number in range(size):
            yield from bottleneck(f"layers.{2 * stage + 1}.layers.{number}")
    yield from block("conv_sep")
    yield from block("features.layers.0", 2)
    yield "features.layers.2"
    yield "features.layers.3"
