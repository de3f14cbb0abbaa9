"""What input an ONNX model takes, and which output is its embedding. Every command asks here.

The input comes from our record, the user's flags, a config file, the model's metadata, its own normalising
ops, or the trainer whose network it is, in that order. Otherwise the user is asked.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from plsc.convert.config_files import read_config_beside
from plsc.convert.hub.inputs import input_beside, size_beside
from plsc.convert.onnx_files import open_session
from plsc.convert.onnx_networks import KnownNetwork
from plsc.convert.onnx_output import embedding_output
from plsc.convert.record import KEY, Record, beyond_the_record
from plsc.errors import UserError, failing_as
from plsc.preprocessing import Preprocessing, UnknownInput
from plsc.settings.checking import from_text
from plsc.settings.groups import PRESETS
from plsc.settings.values import Size, image_size_of, shown_size, sides

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
_REARRANGING = ("Identity", "Cast", "Transpose", "Gather", "Slice", "Split", "Concat", "Squeeze", "Unsqueeze")
_IN_METADATA = ("input_mean", "input_std", "channel_order")


@dataclass(frozen=True)
class Normalisation:
    """The ops at a model's start that work on each pixel by itself. They compute `matrix @ pixel + shift`."""

    nodes: list[onnx.NodeProto]
    result: str
    matrix: np.ndarray
    shift: np.ndarray

    @property
    def is_arithmetic(self) -> bool:
        return not (np.allclose(self.matrix.sum(axis=1), 1) and np.allclose(self.shift, 0))

    @property
    def swaps_colours(self) -> bool:
        return bool(abs(self.matrix[0, 2]) > abs(self.matrix[0, 0]))

    def expected_levels(self) -> dict[str, tuple[float]] | None:
        """The input's range, judged by the value that these ops map to zero: a mean pixel, or black."""
        with np.errstate(all="ignore"):
            gain = np.abs(self.matrix.sum(axis=1))
            zero = -self.shift / self.matrix.sum(axis=1)
        centres_bytes = (np.abs(zero - 120) < 45).all()
        if centres_bytes or _only_scales_bytes(zero, gain):
            return {"input_mean": (0,), "input_std": (1,)}
        centres_fractions = ((np.abs(zero - 0.47) < 0.18) & (gain >= 1)).all()
        only_scales_fractions = np.allclose([gain - 255, zero], 0, atol=0.01)
        if centres_fractions or only_scales_fractions:
            return {"input_mean": (0,), "input_std": (255,)}
        return None


def _only_scales_bytes(zero: np.ndarray, gain: np.ndarray) -> bool:
    """Whether black stays near zero, and the gain is within about a factor of two of 1/255."""
    return bool(((np.abs(zero) < 1) & (np.abs(np.log2(255 * gain)) < 1.1)).all())


@dataclass(frozen=True)
class OnnxInput:
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]
    record: Record | None
    fed: Preprocessing  # what the graph gets
    normalisation: Normalisation
    has_own_size: bool
    output: str

    @classmethod
    def of(cls, model: onnx.ModelProto, path: Path, given: Mapping[str, Any]) -> "OnnxInput":
        """`given` are `output_name` and the fields of `Preprocessing`, as far as the user has set them."""
        given = dict(given)
        asked = given.pop("output_name", None)
        held = {each.name for each in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in held]
        shapes = [
            tuple(each.dim_value or None for each in value.type.tensor_type.shape.dim) for value in inputs
        ]
        text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
        record = Record.parse(text, path) if text else None
        if record and record.fed.array:
            array = record.fed.array
            fed = replace(record.fed, **beyond_the_record(given, record.architecture, path))
            name = inputs[0].name
            output = model.graph.output[0].name
            return cls(name, np.dtype(array.dtype), shapes[0], record, fed, _none(name), True, output)
        if len(inputs) != 1 or len(shapes[0]) != 4 or not {3, None} & {shapes[0][1], shapes[0][3]}:
            raise UserError(f"{path} must take one batch of RGB images, but it takes the shapes {shapes}")
        name = inputs[0].name
        (shape,) = shapes
        dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[0].type.tensor_type.elem_type)
        size = shape[1:3] if _is_channels_last(shape) else shape[2:]
        own_size: dict[str, Any] = {"image_size": image_size_of(size)} if all(size) else {}
        if record:
            known = beyond_the_record(given, record.architecture, path) | own_size
        else:
            configured = _from_config(path, given, own_size) | read_config_beside(path)
            known = _from_metadata(model, path) | configured | given | own_size
        fed = replace(record.fed if record else Preprocessing(mirror=True), **known)
        with failing_as(f"{path} does not run as an ONNX model of embeddings"):
            normalisation = _normalisation(model, name, dtype, shape, fed.image_size)
        if not record and not known.keys() >= {"input_mean", "input_std"}:
            levels = _own_levels(model, path, dtype, normalisation, known.get("image_size"))
            fed = replace(fed, **(levels | known))
        found = cls(name, dtype, shape, record, fed, normalisation, "image_size" in known, "")
        with failing_as(f"{path} does not run as an ONNX model of embeddings"):
            output = embedding_output(model, path, found.feed(fed.examples(found.batch or 2)), asked)
        return replace(found, output=output)

    @property
    def batch(self) -> int | None:
        return self.shape[0]

    @property
    def is_channels_last(self) -> bool:
        return not self.fed.array and _is_channels_last(self.shape)

    def feed(self, standard: np.ndarray) -> dict[str, np.ndarray]:
        if self.fed.array:
            return {self.name: standard}
        images = self.fed.from_standard(standard)
        if self.dtype.kind in "ui":
            images = np.rint(images)
        if self.is_channels_last:
            images = images.transpose(0, 2, 3, 1)
        return {self.name: np.ascontiguousarray(images, self.dtype)}

    def of_the_network(self, usual_size: Size) -> Preprocessing:
        """What the layers behind the model's own normalisation get."""
        step = -1 if self.normalisation.swaps_colours else 1
        mean, std = (np.broadcast_to(each, 3)[::step] for each in (self.fed.input_mean, self.fed.input_std))
        std = std / self.normalisation.matrix.sum(axis=1)
        mean = mean - self.normalisation.shift * std
        return replace(
            self.fed,
            image_size=self.fed.image_size if self.has_own_size else usual_size,
            channel_order=self.fed.channel_order[::step],
            input_mean=_rounded(mean),
            input_std=_rounded(std),
        )


def _rounded(levels: np.ndarray) -> tuple[float, ...]:
    """Six digits, since float32 constants make 127.5 a little more or less."""
    return tuple(float(f"{level:.6g}") for level in levels)


def _none(image: str) -> Normalisation:
    return Normalisation([], image, np.eye(3), np.zeros(3))


def _is_channels_last(shape: tuple[int | None, ...]) -> bool:
    return shape[3] == 3 and shape[1] != 3


def _from_config(path: Path, given: Mapping[str, Any], own_size: dict[str, Any]) -> dict[str, Any]:
    fields = input_beside(path, {**given, **own_size})
    size = size_beside(path) if fields and own_size else None
    if size is not None and size != own_size["image_size"]:
        if given.keys() >= {"input_mean", "input_std"}:
            return {}
        raise UserError(
            f"{path} takes images of {shown_size(own_size['image_size'])}, but the config beside it is for "
            f"{shown_size(size)}, so it may be another model's. Move it away, or give --preprocessing"
        )
    return fields


def _from_metadata(model: onnx.ModelProto, path: Path) -> dict[str, Any]:
    fields = {}
    for entry in model.metadata_props:
        if entry.key not in _IN_METADATA:
            continue
        try:
            fields[entry.key] = from_text(entry.key, entry.value)
        except UserError as error:
            raise UserError(f"{path}: in its metadata, {error}") from None
    return fields


def _own_levels(
    model: onnx.ModelProto, path: Path, dtype: np.dtype, normalisation: Normalisation, size: Size | None
) -> dict[str, Any]:
    """The mean and deviation of the input, as far as the graph itself shows them."""
    if dtype.kind in "ui":
        return PRESETS["raw"]
    if normalisation.is_arithmetic:
        if levels := normalisation.expected_levels():
            return levels
        raise UnknownInput(path)
    known = KnownNetwork.of(model, normalisation.nodes, size)
    preset = known.preset if known else None
    if preset:
        is_bgr = (PRESETS[preset]["channel_order"] == "BGR") != normalisation.swaps_colours
        return PRESETS[preset] | {"channel_order": "BGR" if is_bgr else "RGB"}
    raise UnknownInput(path)


def _normalisation(
    model: onnx.ModelProto, image: str, dtype: np.dtype, shape: tuple[int | None, ...], size: Size
) -> Normalisation:
    """Run the first ops on black, red, green and blue, which works however an exporter has written them."""
    nodes = []
    reached = {image}
    varying = {image}
    ends = set[str]()
    for node in model.graph.node:
        sources = varying.intersection(node.input)
        if sources and node.op_type != "Shape":
            varying.update(node.output)
            if sources <= reached and node.op_type in _ARITHMETIC + _REARRANGING:
                nodes.append(node)
                reached.update(node.output)
            else:
                ends |= sources & reached
    if not nodes or not ends:
        return _none(image)
    end = min(ends)
    needed = {end}
    kept = []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    inputs = [each for each in model.graph.input if each.name in needed]
    constants = [each for each in model.graph.initializer if each.name in needed]
    graph = onnx.helper.make_graph(kept[::-1], "start", inputs, [onnx.ValueInfoProto(name=end)], constants)
    start = onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
    session = open_session(start.SerializeToString())
    results = []
    for colour in 255 * np.eye(4, 3, -1):
        fed = np.broadcast_to(colour, (shape[0] or 1, *sides(size), 3)).astype(dtype)
        (out,) = session.run(None, {image: fed if _is_channels_last(shape) else fed.transpose(0, 3, 1, 2)})
        channels = out[0] if out.shape[1:2] == (3,) else np.moveaxis(out[0], -1, 0)
        if len(channels) == 3:
            results.append(channels.reshape(3, -1)[:, 0])
        else:
            results.append(np.full(3, out.mean()))
    black, *colours = np.array(results, float)
    return Normalisation(nodes, end, (colours - black).T / 255, black)
