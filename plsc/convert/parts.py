"""Our layers, each beside the tensors in which another trainer stores it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from plsc.backbones import Architecture
from plsc.backbones.registry import EPSILON, PLACEHOLDER
from plsc.checkpoint.files import Tensors
from plsc.errors import UserError


@dataclass(frozen=True)
class Slot:
    """One of our layers that has tensors."""

    kind: str  # conv, norm, prelu, linear, layer_norm or positions
    key: str
    shapes: dict[str, tuple[int, ...]]  # by attribute

    def key_of(self, attribute: str) -> str:
        return f"{self.key}.{attribute}".lstrip(".")


@dataclass(frozen=True)
class Part:
    """The other trainer's name for each attribute. A convolution or norm with no names is the identity."""

    names: dict[str, str] = field(default_factory=dict)
    transposed: bool = False  # a linear layer's weight is [out, in]
    epsilon: float = EPSILON


# One for each slot, in the order in which they are used. A unit's shortcut comes after its branch.
Parts = Callable[[Sequence[Slot]], Iterable[Part]]


def slots_of(architecture: Architecture) -> list[Slot]:
    import paddle

    from passes import ir
    from plsc.process import using_paddle

    with (
        using_paddle(),
        ir.appending_to(paddle.static.Program(), paddle.static.Program()),
        paddle.utils.unique_name.guard(),
    ):
        layers: dict[str, dict[str, tuple[int, ...]]] = {}
        for key, value in architecture.build().state_dict().items():
            layer, _, attribute = key.rpartition(".")
            layers.setdefault(layer, {})[attribute] = tuple(value.shape)
    return [Slot(_kind(shapes), key, shapes) for key, shapes in layers.items()]


def _kind(shapes: dict[str, tuple[int, ...]]) -> str:
    for attribute, kind in (("_mean", "norm"), ("_weight", "prelu"), ("positions", "positions")):
        if attribute in shapes:
            return kind
    return {1: "layer_norm", 2: "linear", 4: "conv"}[len(shapes["weight"])]


def fill(architecture: Architecture, parts: Parts, tensors: Tensors) -> Tensors:
    """Our weights from theirs, all of which must be used."""
    slots = slots_of(architecture)
    weights = {}
    used = set[str]()
    # The bias of the previous layer, if our layer has no place for one. The next norm absorbs it.
    bias: np.ndarray | float = 0.0
    for slot, part in zip(slots, parts(slots), strict=True):
        arrays = dict(_taken(slot, part, tensors))
        used.update(part.names.values())
        if slot.kind == "norm":
            arrays = {name: np.full(slot.shapes[name], value) for name, value in PLACEHOLDER.items()} | arrays
            arrays["_mean"] = arrays["_mean"] - bias
            arrays["_variance"] = arrays["_variance"] + (part.epsilon - EPSILON)
        elif slot.kind == "conv" and not arrays:
            arrays["weight"] = np.eye(slot.shapes["weight"][0])[:, :, None, None]
        elif np.any(bias):
            raise UserError(f"the layer before {slot.key} has a bias, for which this network has no place")
        bias = 0.0 if "bias" in slot.shapes else arrays.pop("bias", 0.0)
        for name, shape in slot.shapes.items():
            weights[slot.key_of(name)] = np.ascontiguousarray(arrays.get(name, np.zeros(shape)), np.float32)
    if left := sorted(tensors.keys() - used):
        more = f" (and {len(left) - 1} more)" if len(left) > 1 else ""
        raise UserError(f"the tensor {left[0]} is left over{more}")
    return weights


def _taken(slot: Slot, part: Part, tensors: Tensors) -> Iterator[tuple[str, np.ndarray]]:
    for attribute, name in part.names.items():
        if name not in tensors:
            raise UserError(f"the tensor {name} is missing")
        values = tensors[name]
        is_transposed = slot.kind == "linear" and attribute == "weight" and part.transposed
        # A bias that our layer lacks has one number for each output.
        output_axis = 1 if slot.kind == "linear" else 0
        wanted = slot.shapes.get(attribute) or (slot.shapes["weight"][output_axis],)
        if is_transposed:
            wanted = wanted[::-1]
        if slot.kind == "prelu" and values.size == 1:
            values = np.full(wanted, values.item())
        # Slopes and biases come with axes of length 1, and a linear layer can be a 1x1 convolution.
        if [size for size in values.shape if size != 1] != [size for size in wanted if size != 1]:
            raise UserError(f"the tensor {name} has shape {list(values.shape)}, not {list(wanted)}")
        values = values.reshape(wanted).astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise UserError(f"the tensor {name} holds numbers that are not finite")
        yield attribute, values.T if is_transposed else values
