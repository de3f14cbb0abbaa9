"""arcface_paddle's checkpoints, which are folders with a pickle for each tensor, and PLSC 2.4's .pdparams."""

import json
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from plsc.backbones import Architecture
from plsc.checkpoint.files import Tensors
from plsc.convert import recognising
from plsc.convert.foreign import Foreign, RankCenters, in_rank_order
from plsc.convert.parts import Part, Parts, Slot
from plsc.convert.recognising import count, shape_of
from plsc.convert.torch_names import TORCH_ATTRIBUTES
from plsc.data.formats.pickles import PlainUnpickler, as_array, check_lengths
from plsc.errors import UserError

_CENTERS = re.compile(r"dist@fc@rank@(\d+)\.w(_0)?")
_NORM = ("weight", "bias", "_mean", "_variance")


class _Unpickler(PlainUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        def array_of_eval(_expression: str, names: dict[str, Any]) -> Any:
            return names["data"]

        def array_of_pair(pair: tuple[str, Any]) -> Any:
            return pair[1]

        if module in ("builtins", "__builtin__") and name == "eval":  # eval("data", {"data": array})
            return array_of_eval
        if module in ("builtins", "__builtin__") and name == "tuple":  # tuple((name, array))
            return array_of_pair
        return OrderedDict if name == "OrderedDict" else super().find_class(module, name)


def open_paddle(folder: Path) -> Foreign:
    files = {file.name.removesuffix(".pdparam"): file for file in folder.glob("[!.]*.pdparam")}
    by_rank = {}
    for name in list(files):
        if match := _CENTERS.fullmatch(name):
            by_rank[int(match[1])] = files.pop(name)
    tensors = {name: _read(file) for name, file in files.items()}
    try:
        architecture, parts = _recognise(tensors)
    except UserError as error:
        raise UserError(f"{folder}: {error}") from None
    ranks = [RankCenters(_centers(file).shape, partial(_centers, file)) for file in in_rank_order(by_rank)]
    model = Foreign(folder, "arcface_paddle", architecture, tensors, parts, ranks)
    announced = _announced_classes(folder) if ranks else None
    if announced and announced > model.num_classes:
        raise UserError(
            f"{folder}: meta.json has {announced:,} classes, but the dist@fc@rank files hold "
            f"{model.num_classes:,}; put back the missing ones, or move all away to take the backbone alone"
        )
    return model


def read_pdparams(file: Path) -> Tensors:
    """The tensors in PyTorch's names and layout. In that form, PLSC 2.4's networks are arcface_torch's."""
    tensors = {}
    for name, values in _load(file, _arrays).items():
        layer, dot, attribute = name.rpartition(".")
        if layer != "head":  # The head holds only one rank's centres.
            is_matrix = attribute == "weight" and values.ndim == 2
            torch_name = layer + dot + TORCH_ATTRIBUTES.get(attribute, attribute)
            tensors[torch_name] = values.T if is_matrix else values
    return tensors


def _arrays(saved: Any) -> Tensors:
    return {name: _array(value) for name, value in saved.items() if not name.endswith("@@")}


def _array(saved: Any) -> np.ndarray:
    return as_array(saved[1] if isinstance(saved, tuple) else saved)


def _read(file: Path) -> np.ndarray:
    return _load(file, _array)


def _load(file: Path, take: Callable[[Any], Any]) -> Any:
    with open(file, "rb") as stream:
        try:
            check_lengths(stream, file.stat().st_size)
            stream.seek(0)
            return take(_Unpickler(stream).load())
        except Exception as error:  # Unpickling damaged data can raise nearly anything.
            raise UserError(
                f"{file} is not a file of paddle.save, or it is damaged ({error!s:.120})"
            ) from None


def _centers(file: Path) -> np.ndarray:
    return _read(file).T


def _announced_classes(folder: Path) -> int | None:
    try:
        return int(json.loads((folder / "meta.json").read_bytes())["num_classes"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _recognise(tensors: Tensors) -> tuple[Architecture, Parts]:
    parameters = count(r"create_parameter_(\d+)", tensors)
    if parameters:
        layers = (parameters + 2) // 3  # Each layer has a weight, a scale and a bias.
        first, kernel, last = (
            shape_of(tensors, f"create_parameter_{3 * at}.w_0", 4) for at in (0, layers - 2, layers - 1)
        )
        return recognising.mobile(first[0], kernel[-1], last[0]), _mobile_parts
    is_static = any(name.startswith("conv2d_") for name in tensors)
    if not is_static and not any(name.startswith("res") for name in tensors):
        raise UserError(
            f"the network is unknown: {', '.join(sorted(tensors)[:3])} are not arcface_paddle's names"
        )
    features, embedding_size = shape_of(tensors, "fc_0.w_0" if is_static else "fc.w_0", 2)
    if is_static:  # A unit has three batch norms. The shortcuts have four more, and the ends three.
        units = (count(r"batch_norm_(\d+)", tensors) - 7) // 3
    else:
        units = len({match[1] for name in tensors if (match := re.match(r"res(\d.)_", name))})
    architecture = recognising.iresnet(units, features, embedding_size)
    return architecture, _static_parts if is_static else _dynamic_parts


def _numbered(slots: Sequence[Slot]) -> Iterator[tuple[Slot, int]]:
    """Each slot with the number of those of its kind before it."""
    seen: Counter[str] = Counter()
    for slot in slots:
        yield slot, seen[slot.kind]
        seen[slot.kind] += 1


def _static_parts(slots: Sequence[Slot]) -> Iterator[Part]:
    for slot, number in _numbered(slots):
        stem, endings = {
            "conv": ("conv2d", {"weight": "w_0"}),
            "norm": ("batch_norm", dict(zip(_NORM, ("w_0", "b_0", "w_1", "w_2"), strict=True))),
            "prelu": ("prelu", {"_weight": "w_0"}),
            "linear": ("fc", {"weight": "w_0", "bias": "b_0"}),
        }[slot.kind]
        yield Part({own: f"{stem}_{number}.{ending}" for own, ending in endings.items()})


def _dynamic_parts(slots: Sequence[Slot]) -> Iterator[Part]:
    ends = {"body.0.conv": "conv1", "body.0.norm": "bn_conv1", "body.6": "bn_fc_1", "norm": "bn_fc_2"}
    branches = {"branch.1": "branch2a", "branch.3": "branch2b", "shortcut": "branch1"}
    for slot, number in _numbered(slots):
        if slot.kind == "prelu":
            yield Part({"_weight": f"p_re_lu_{number}.w_0"})
        elif slot.kind == "linear":
            yield Part({"weight": "fc.w_0", "bias": "fc.b_0"})
        else:
            stem = ends.get(slot.key)
            if stem is None:
                _, stage, unit, inner = slot.key.split(".", 3)
                place = stage + chr(ord("a") + int(unit))
                branch = branches.get(inner.rpartition(".")[0])
                prefix = "res" if slot.kind == "conv" else "bn"
                stem = f"{prefix}{place}_{branch}" if branch else f"bn_{place}_before"
            endings = ("weights",) if slot.kind == "conv" else ("scale", "offset", "mean", "variance")
            yield Part({own: f"{stem}_{ending}" for own, ending in zip(_NORM, endings, strict=False)})


def _mobile_parts(slots: Sequence[Slot]) -> Iterator[Part]:
    layer = -1
    for slot, number in _numbered(slots):
        if slot.kind in ("conv", "linear"):
            layer += 1
        weight, scale, bias = (f"create_parameter_{3 * layer + at}.w_0" for at in range(3))
        statistics = (f"batch_norm2d_{layer}.w_{at}" for at in (1, 2))
        if slot.kind == "norm":
            yield Part(dict(zip(_NORM, (scale, bias, *statistics), strict=True)))
        elif slot.kind == "prelu":
            yield Part({"_weight": f"p_re_lu_{number}.w_0"}, transposed=True)
        else:
            yield Part({"weight": weight}, transposed=True)
