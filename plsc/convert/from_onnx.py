"""Import an ONNX model as one of our networks if it is one, and otherwise translate it op by op.

A translated model cannot be exported to arcface_torch. Either way, the result is compared with the original.
"""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from plsc.checkpoint.files import Tensors
from plsc.convert.foreign import Foreign
from plsc.convert.onnx_files import load_onnx, open_session
from plsc.convert.onnx_input import OnnxInput
from plsc.convert.onnx_layers import constants_of
from plsc.convert.onnx_networks import KnownNetwork
from plsc.convert.steadiness import refuse_unsteady
from plsc.convert.translation.translating import translate
from plsc.data import GeneratedIdentities
from plsc.errors import UserError, failing_as
from plsc.evaluation.embedding import unit_rows
from plsc.settings.values import shown_size

log = logging.getLogger(__name__)

# The limit for one element of a unit embedding. Another network differs by a hundred times as much.
_TOLERANCE = 1e-3
_PICTURES = 3


def open_onnx(path: Path, given: Mapping[str, Any]) -> Foreign:
    model = load_onnx(path)
    image = OnnxInput.of(model, path, given)
    if image.fed.array:
        raise UserError(f"{path} takes arrays, and only models of images are translated: give its checkpoint")
    if given.get("image_size", image.fed.image_size) != image.fed.image_size:
        raise UserError(f"{path} takes only the image_size {shown_size(image.fed.image_size)}")
    model.graph.output.sort(key=lambda output: output.name != image.output)
    is_half = any(each.dtype == np.float16 for each in constants_of(model).values())
    check = partial(_check, image, is_half)
    size = image.fed.image_size if image.has_own_size else None
    if known := KnownNetwork.of(model, image.normalisation.nodes, size):
        foreign = Foreign(path, "ONNX", known.architecture, known.tensors, known.parts, check=check)
        foreign.take(image.of_the_network(known.architecture.image_size))
        try:
            foreign.backbone_weights()  # This compares the outputs. Matching shapes alone prove little.
            return foreign
        except UserError:
            log.warning(
                f"{path} has the layers of {known.architecture.backbone}, but computes something else, so it "
                "is translated op by op"
            )
    try:
        architecture, tensors = translate(model, image)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    with failing_as(f"{path} does not run as an ONNX model of embeddings"):
        refuse_unsteady(partial(_run, open_session(path), image), image.fed, path)
    foreign = Foreign(path, "ONNX", architecture, tensors, check=check)
    foreign.take(image.fed)
    return foreign


def _run(session: Any, image: OnnxInput, images: np.ndarray) -> np.ndarray:
    batch = image.batch or len(images)
    groups = np.resize(images, (-(-len(images) // batch), batch, *images.shape[1:]))
    rows = [session.run([image.output], image.feed(group))[0].reshape(batch, -1) for group in groups]
    return np.concatenate(rows, dtype=np.float32)[: len(images)]


def _check(
    image: OnnxInput, is_half: bool, model: Foreign, weights: Tensors, images: np.ndarray | None
) -> None:
    from plsc.backbones.embedder import WeightsEmbedder
    from plsc.distributed.joining import device_for_inference

    if images is None:
        pictures = GeneratedIdentities(_PICTURES, 1).images
        images = pictures.as_input(pictures.load(range(_PICTURES), model.architecture.image_size))
    # A GPU may not have been chosen yet, when the file is opened.
    ours = WeightsEmbedder(model.architecture, weights, here=device_for_inference("cpu"))(images)
    with failing_as(f"{model.path} does not run, so its conversion cannot be checked"):
        theirs = _run(open_session(model.path), image, images)
    difference = np.abs(unit_rows(ours) - unit_rows(theirs)).max() if ours.shape == theirs.shape else np.inf
    if not difference <= _TOLERANCE * (10 if is_half else 1):
        raise UserError(
            f"{model.path}: as {model.architecture.backbone}, its unit embeddings differ from "
            f"onnxruntime's by {difference:.1e}, so it cannot be converted"
        )
