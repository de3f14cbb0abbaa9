"""Export into a scratch folder, compare with the checkpoint, and only then put the files in place."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from plsc.backbones.embedder import WeightsEmbedder
from plsc.backbones.lookups import put_negative_rows_outside
from plsc.checkpoint import Checkpoint
from plsc.convert import open_foreign
from plsc.convert.record import KEY, Record
from plsc.convert.to_torch import write_arcface_torch
from plsc.convert.torch_files import is_written_here
from plsc.drafts import draft_folder, publish
from plsc.errors import UserError
from plsc.evaluation.embedding import unit_rows
from plsc.evaluation.protocol import Embedder
from plsc.importing import require_extra
from plsc.models.paddle_runtime import PaddleEmbedder

TOLERANCE = 1e-4
BATCH_SIZES = (1, 2, 7)


class ParityError(RuntimeError):
    """An exported model does not give the checkpoint's embeddings."""


@dataclass(frozen=True)
class Export:
    files: list[Path]
    differences: dict[int, float]
    """By batch size, the largest difference from the checkpoint in any element of a unit embedding."""


def export_checkpoint(
    checkpoint: Checkpoint,
    kind: Literal["paddle", "onnx", "arcface_torch"],
    output_dir: Path,
    backbone: str | None = None,
) -> Export:
    if kind == "onnx":
        require_extra("onnx", "paddle2onnx", "onnx", "onnxruntime")
    architecture = checkpoint.architecture
    record = Record.of(checkpoint)
    original = checkpoint.embedder(backbone)
    name = re.split("[.:]", architecture.backbone)[-1]
    try:
        with draft_folder(output_dir) as scratch:
            if kind == "arcface_torch":
                files, exported = _write_state_dict(checkpoint, Path(scratch, "model.pt"))
            else:
                files, exported = _write(original, record, kind, Path(scratch).resolve() / name)
            differences = _differences(original, exported, record.fed.examples(max(BATCH_SIZES)))
            if not all(difference <= TOLERANCE for difference in differences.values()):
                raise ParityError(
                    f"the {kind} model differs from {checkpoint.path} by "
                    f"{np.max(list(differences.values())):.1e}, above the tolerance of {TOLERANCE:.0e}; "
                    "nothing was written"
                )
            for file in (output_dir / each.name for each in files):
                if file.exists() and not _is_an_export(file):
                    raise UserError(f"{file} exists, and no export wrote it; choose another --output_dir")
            return Export([publish(file, output_dir / file.name) for file in files], differences)
    except OSError as error:
        raise UserError(f"cannot write to output_dir {output_dir}: {error.strerror or error}") from error


def _is_an_export(file: Path) -> bool:
    with suppress(UserError, FileNotFoundError):
        if file.suffix == ".onnx":
            from plsc.convert.onnx_files import load_onnx

            return any(entry.key == KEY for entry in load_onnx(file).metadata_props)
        if file.suffix == ".pt":
            return is_written_here(file)
        return bool(Record.of_paddle_model(file.with_suffix(".json")))
    return False


def _write(original: WeightsEmbedder, record: Record, kind: str, prefix: Path) -> tuple[list[Path], Embedder]:
    if kind == "onnx":
        put_negative_rows_outside(original.graph.program)
    original.save_inference_model(str(prefix))
    model_file = prefix.with_suffix(".json")
    params_file = prefix.with_suffix(".pdiparams")
    if kind == "paddle":
        record.add_to_paddle_model(model_file)
        return [model_file, params_file], PaddleEmbedder(model_file, params_file, {})
    from plsc.export.onnx_model import convert
    from plsc.models.onnx_runtime import OnnxEmbedder

    onnx_file = prefix.with_suffix(".onnx")
    convert(model_file, params_file, onnx_file, record)
    return [onnx_file], OnnxEmbedder(onnx_file, {}, "cpu")


def _write_state_dict(checkpoint: Checkpoint, file: Path) -> tuple[list[Path], Embedder]:
    """There is no PyTorch here to run it, so it is checked by being read back."""
    write_arcface_torch(checkpoint.architecture, checkpoint.backbone_weights(), file)
    written = open_foreign(file)
    return [file], WeightsEmbedder(written.architecture, written.backbone_weights())


def _differences(original: Embedder, exported: Embedder, images: np.ndarray) -> dict[int, float]:
    expected = unit_rows(original(images))
    return {n: float(np.abs(unit_rows(exported(images[:n])) - expected[:n]).max()) for n in BATCH_SIZES}
