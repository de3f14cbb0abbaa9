"""What input an ONNX model takes. Every command asks here.

1. A model that plsc exported has a record that says it.
2. The user's flags decide, and then a config file beside the model.
3. A model that takes bytes gets pixels from 0 to 255.
4. A model that scales or shifts its input gets the range that this arithmetic normalises.
5. Any other model gets -1 to 1, as InsightFace's models do, unless its first layer expects far larger
numbers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from plsc.convert.config_files import read_config_beside
from plsc.convert.hub.files import input_of_processor
from plsc.convert.onnx_files import open_session
from plsc.convert.onnx_layers import constants_of
from plsc.convert.record import KEY, Record, beyond_the_record
from plsc.declarations.values import Size, image_size_of, sides
from plsc.errors import UserError
from plsc.preprocessing import Preprocessing

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
_REARRANGING = ("Identity", "Cast", "Transpose", "Gather", "Slice", "Split", "Concat", "Squeeze", "Unsqueeze")
# A first layer that passes on less than this much of its input was made for pixels from 0 to 255.
_LEAST_GAIN = 0.03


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
        """By the input value that it takes to zero, which is a mean pixel or black."""
        with np.errstate(all="ignore"):
            gain = np.abs(self.matrix.sum(axis=1))
            zero = -self.shift / self.matrix.sum(axis=1)
        if (np.abs(zero - 120) < 45).all() or (
            (np.abs(zero) < 1) & (np.abs(np.log2(255 * gain)) < 1.1)
        ).all():
            return {"input_mean": (0,), "input_std": (1,)}
        if ((np.abs(zero - 0.47) < 0.18) & (gain >= 1)).all() or np.allclose(
            [gain - 255, zero], 0, atol=0.01
        ):
            return {"input_mean": (0,), "input_std": (255,)}
        return None


@dataclass(frozen=True)
class OnnxInput:
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]
    record: Record | None
    fed: Preprocessing  # what the graph gets
    normalisation: Normalisation
    has_own_size: bool

    @classmethod
    def of(cls, model: onnx.ModelProto, path: Path, given: Mapping[str, Any]) -> "OnnxInput":
        """`given` are fields of `Preprocessing` that the user has set."""
        held = {each.name for each in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in held]
        shapes = [
            tuple(each.dim_value or None for each in value.type.tensor_type.shape.dim) for value in inputs
        ]
        text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
        record = Record.parse(text, path) if text else None
        if record and (array := record.fed.array):
            fed = replace(record.fed, **beyond_the_record(given, record.architecture, path))
            return cls(
                inputs[0].name, np.dtype(array.dtype), shapes[0], record, fed, _none(inputs[0].name), True
            )
        if len(inputs) != 1 or len(shapes[0]) != 4 or not {3, None} & {shapes[0][1], shapes[0][3]}:
            raise UserError(f"{path} must take one batch of RGB images, but it takes the shapes {shapes}")
        name, (shape,) = inputs[0].name, shapes
        dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[0].type.tensor_type.elem_type)
        size = shape[1:3] if _is_channels_last(shape) else shape[2:]
        if record:
            given = beyond_the_record(given, record.architecture, path)
        known = {**({} if record else input_of_processor(path.parent) | read_config_beside(path)), **given}
        known |= {"image_size": image_size_of(size)} if all(size) else {}
        fed = replace(record.fed if record else Preprocessing(mirror=True), **known)
        try:
            normalisation = _normalisation(model, name, dtype, shape, fed.image_size)
        except Exception as error:  # onnxruntime's errors have no narrower base.
            raise UserError(f"{path} does not run as an ONNX model of embeddings: {error!s:.300}") from None
        if not record:
            fed = replace(fed, **{**_usual_input(model, path, dtype, normalisation, known), **known})
        return cls(name, dtype, shape, record, fed, normalisation, "image_size" in known)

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
        images = np.rint(images) if self.dtype.kind in "ui" else images
        images = images.transpose(0, 2, 3, 1) if self.is_channels_last else images
        return {self.name: np.ascontiguousarray(images, self.dtype)}

    def of_the_network(self, usual_size: Size) -> Preprocessing:
        """What the layers behind the model's own normalisation get."""
        step = -1 if self.normalisation.swaps_colours else 1
        mean, std = (np.broadcast_to(each, 3)[::step] for each in (self.fed.input_mean, self.fed.input_std))
        std = std / self.normalisation.matrix.sum(axis=1)
        # Rounded, since float32 constants make 127.5 a little more or less.
        levels = (
            tuple(float(f"{x:.6g}") for x in each) for each in (mean - self.normalisation.shift * std, std)
        )
        size = self.fed.image_size if self.has_own_size else usual_size
        order = self.fed.channel_order[::step]
        return Preprocessing(size, self.fed.resize_filter, order, next(levels), next(levels), self.fed.mirror)


def _none(image: str) -> Normalisation:
    return Normalisation([], image, np.eye(3), np.zeros(3))


def _is_channels_last(shape: tuple[int | None, ...]) -> bool:
    return shape[3] == 3 != shape[1]


def _usual_input(
    model: onnx.ModelProto,
    path: Path,
    dtype: np.dtype,
    normalisation: Normalisation,
    known: Mapping[str, Any],
) -> dict[str, Any]:
    levels: dict[str, Any] | None = {}
    if dtype.kind in "ui":
        levels = {"input_mean": (0,), "input_std": (1,)}
    elif normalisation.is_arithmetic:
        levels = normalisation.expected_levels()
    elif _first_gain(model, normalisation.result) < _LEAST_GAIN:
        levels = None
    if levels is None and not {"input_mean", "input_std"} <= known.keys():
        raise UserError(
            f"{path} scales its input in a way that does not show which range it takes. Give --input_mean "
            "and --input_std: 0 and 1 for pixels from 0 to 255, 0 and 255 for 0 to 1, or 127.5 and 127.5 "
            "for -1 to 1"
        )
    # AdaFace trains on BGR. Its graph is the one with PReLUs and a pooling window of one pixel.
    kinds = {
        (node.op_type, *next((each.ints for each in node.attribute if each.name == "kernel_shape"), ()))
        for node in model.graph.node
    }
    is_bgr = {("MaxPool", 1, 1), ("PRelu",)} <= kinds and not normalisation.swaps_colours
    return {**(levels or {}), "channel_order": "BGR" if is_bgr else "RGB"}


def _normalisation(
    model: onnx.ModelProto, image: str, dtype: np.dtype, shape: tuple[int | None, ...], size: Size
) -> Normalisation:
    """Found by running those ops on black, red, green and blue, however an exporter has spelled them."""
    nodes, reached, varying, ends = [], {image}, {image}, set[str]()
    for node in model.graph.node:
        if (sources := varying.intersection(node.input)) and node.op_type != "Shape":
            varying.update(node.output)
            if sources <= reached and node.op_type in _ARITHMETIC + _REARRANGING:
                nodes.append(node)
                reached.update(node.output)
            else:
                ends |= sources & reached
    if not nodes or not ends:
        return _none(image)
    end, needed, kept = min(ends), {min(ends)}, []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    inputs, constants = (
        [each for each in part if each.name in needed]
        for part in (model.graph.input, model.graph.initializer)
    )
    graph = onnx.helper.make_graph(kept[::-1], "start", inputs, [onnx.ValueInfoProto(name=end)], constants)
    start = onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
    session, results = open_session(start.SerializeToString()), []
    for colour in 255 * np.eye(4, 3, -1):
        fed = np.broadcast_to(colour, (shape[0] or 1, *sides(size), 3)).astype(dtype)
        (out,) = session.run(None, {image: fed if _is_channels_last(shape) else fed.transpose(0, 3, 1, 2)})
        channels = out[0] if out.shape[1:2] == (3,) else np.moveaxis(out[0], -1, 0)
        results.append(
            channels.reshape(len(channels), -1)[:, 0] if len(channels) == 3 else np.full(3, out.mean())
        )
    black, *colours = np.array(results, float)
    return Normalisation(nodes, end, (colours - black).T / 255, black)


def _first_gain(model: onnx.ModelProto, image: str) -> float:
    """That of the stronger filters of the first convolution, with the batch norm behind it."""
    readers = {
        node.input[0]: node for node in reversed(model.graph.node) if node.input and node.op_type != "Shape"
    }
    conv, constants = readers.get(image), constants_of(model)
    if not conv or conv.op_type != "Conv" or conv.input[1] not in constants:
        return 1.0
    gains = np.linalg.norm(
        (filters := constants[conv.input[1]].astype(float)).reshape(len(filters), -1), axis=1
    )
    norm = readers.get(conv.output[0])
    if norm and norm.op_type == "BatchNormalization" and constants.keys() >= set(norm.input[1:]):
        gains *= np.abs(constants[norm.input[1]]) / np.sqrt(constants[norm.input[4]] + 1e-5)
    elif norm and norm.op_type.endswith("Normalization"):
        return 1.0
    return float(np.quantile(gains, 0.9))
