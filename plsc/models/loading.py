"""From a path to a `Model`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plsc import logs
from plsc.backbones.registry import BACKBONES
from plsc.checkpoint import Checkpoint, open_checkpoint
from plsc.checkpoint.reading import candidates
from plsc.convert import open_foreign
from plsc.convert.hub.opening import has_hub_form
from plsc.convert.record import beyond_the_record
from plsc.convert.steadiness import refuse_unsteady
from plsc.errors import UserError, failing_as
from plsc.importing import late_imports, require_extra
from plsc.models.exported import ExportedEmbedder
from plsc.models.model import Model
from plsc.preprocessing import MODEL_SETTINGS, with_preset
from plsc.settings import checked, default

if TYPE_CHECKING:
    from plsc.device import Device


@logs.keeping_the_root_logger()
def load(
    path: str | os.PathLike[str],
    *,
    device: str = default("device"),
    mirror: bool | None = None,
    batch_size: int = default("batch_size"),
    backbone: str | None = None,
    **described: Any,
) -> Model:
    """Open a trained model, and return a `Model`.

    - `path` is a run's folder (for its newest checkpoint), a checkpoint, an exported model, an ONNX file,
      another trainer's weights, or `hf:OWNER/NAME`. An ONNX file is run by onnxruntime.
    - `device` is `auto`, `cpu` or `gpu`.
    - `mirror` adds the embedding of the horizontally flipped image. By default that is done if the model was
      trained with flipping.
    - `batch_size` is the number of images that are embedded at once.
    - `backbone`, as `module:Class`, allows the import of a Layer that a checkpoint names but does not
      contain.
    - For a model from another project, `preprocessing` names its input in one word. `image_size`,
      `resize_filter`, `resize_mode`, `crop_share`, `channel_order`, `input_mean` and `input_std` give the
      details, and `output_name` is the output of an ONNX model that is the embedding.
    """
    path = Path(os.path.expanduser(path))
    device = checked("device", device)
    if unknown := sorted(described.keys() - set(MODEL_SETTINGS)):
        raise TypeError(f"load() got an unexpected keyword argument {unknown[0]!r}")
    given = with_preset(
        {name: checked(name, value) for name, value in described.items() if value is not None}
    )
    if mirror is not None:
        given["mirror"] = mirror
    if candidates(path):
        model = from_checkpoint(open_checkpoint(path), given, device, backbone)
    elif has_hub_form(path):
        model = _from_foreign(path, given, device)
    else:
        model = _from_file(_model_file(path), given, device)
    return replace(model, batch_size=checked("batch_size", batch_size))


def _from_file(file: Path, given: dict[str, Any], device: str) -> Model:
    if file.suffix.lower() == ".onnx":
        return from_onnx(file, given, device)
    if file.suffix in (".json", ".pdmodel", ".pdiparams"):
        program = file.with_suffix(".pdmodel" if file.with_suffix(".pdmodel").exists() else ".json")
        return from_paddle(program, file.with_suffix(".pdiparams"), given, device)
    return _from_foreign(file, given, device)


def from_checkpoint(
    checkpoint: Checkpoint, given: dict[str, Any], device: str, backbone: str | None
) -> Model:
    given = beyond_the_record(given, checkpoint.architecture, checkpoint.path)
    preprocessing = replace(checkpoint.preprocessing, **given)
    name = checkpoint.architecture.backbone
    embedder = checkpoint.embedder(backbone, _ready(device))
    teacher = checkpoint.manifest.teacher
    if name not in BACKBONES:
        refuse_unsteady(embedder, preprocessing, checkpoint.path)
    return Model(embedder, preprocessing, checkpoint.path, checkpoint, name, teacher=teacher)


def from_onnx(file: Path, given: dict[str, Any], device: str) -> Model:
    require_extra("onnx", "onnxruntime", "onnx")
    with late_imports():
        from plsc.models.onnx_runtime import OnnxEmbedder
    return _exported(OnnxEmbedder(file, given, device), file)


def from_paddle(model_file: Path, params_file: Path, given: dict[str, Any], device: str) -> Model:
    with late_imports():
        from plsc.models.paddle_runtime import PaddleEmbedder
    return _exported(PaddleEmbedder(model_file, params_file, given, _ready(device)), model_file)


def _exported(embedder: ExportedEmbedder, file: Path) -> Model:
    with failing_as(f"{file} does not run on one image"):
        refuse_unsteady(embedder, embedder.fed, file)
    record = embedder.record
    if not record:
        return Model(embedder, embedder.fed, file)
    return Model(embedder, embedder.fed, file, backbone=record.architecture.backbone, teacher=record.teacher)


def _from_foreign(path: Path, given: dict[str, Any], device: str) -> Model:
    foreign = open_foreign(path, **given)
    with late_imports():
        from plsc.backbones.embedder import WeightsEmbedder
    embedder = WeightsEmbedder(foreign.architecture, foreign.backbone_weights(), here=_ready(device))
    return Model(embedder, foreign.preprocessing, path)


def _ready(device: str) -> "Device":
    with late_imports():
        from plsc.backbones import embedder  # noqa: F401
        from plsc.distributed.joining import device_for_inference
    return device_for_inference(device)


def _model_file(path: Path) -> Path:
    """The model in a folder that `plsc export` wrote, or else `path` itself."""
    if not path.is_dir():
        return path
    found = sorted(path.glob("[!.]*.onnx")) + sorted(path.glob("[!.]*.pdiparams"))
    if len(found) > 1:
        raise UserError(f"{path} holds {found[0].name} and {found[1].name}: give the file itself")
    return found[0] if found else path
