"""The flags by which validation, export and inference name a model, and opening it."""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

import plsc
from plsc import launcher
from plsc.checkpoint import Checkpoint, folder, open_checkpoint
from plsc.commands.parser import Parser, add_setting, path, typed
from plsc.data.landmarks import Landmarks
from plsc.data.opening import as_paths
from plsc.errors import UserError
from plsc.options.values import Deviations, Levels, Paths

if TYPE_CHECKING:
    from plsc.evaluation import Embedder, Options
    from plsc.export.feeding import Feeding

# A batch of 112x112 images takes 150 MB per thousand, before any layer of the network.
MAX_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Model:
    embedder: "Embedder"
    mirror: bool
    checkpoint: Checkpoint | None
    source: Path
    options: "Options"

    def say_which(self) -> None:
        if self.checkpoint:
            say_which(self.checkpoint)


def say_which(checkpoint: Checkpoint) -> None:
    """A run's folder stands for its newest checkpoint, which need not be its best."""
    best, _ = folder.best(checkpoint.path.parent) or (checkpoint.path, None)
    other = "" if best.samefile(checkpoint.path) else f"; the run's best is {best}"
    if launcher.rank() == 0:
        print(f"Used the checkpoint {checkpoint.path}{other}", file=sys.stderr)


def add_landmarks_flag(parser: argparse.ArgumentParser) -> None:
    meaning = "lists of five landmarks for each image, by which faces are aligned first"
    parser.add_argument("--landmarks", type=typed(Paths), default=[], metavar="FILES", help=meaning)


def add_checkpoint_flags(parser: Parser) -> None:
    parser.add_argument("--checkpoint_dir", type=path, metavar="RUN", help="a checkpoint or a run's folder")
    old = parser.add_argument_group("from arcface_paddle", "Not needed; checked against the model.")
    add_setting(old, "is_static")
    old.add_argument("--backbone")
    old.add_argument("--embedding_size", type=int)


def add_model_flags(parser: Parser) -> None:
    add_checkpoint_flags(parser)
    add = parser.add_argument
    add("--model_file", type=path, help="an exported Paddle model, with --params_file")
    add("--params_file", type=path)
    add("--onnx_file", type=path, help="an exported ONNX model")
    add("--export_type", choices=("paddle", "onnx"), help="which to use, if both kinds of file are given")
    own = "of a model from elsewhere, which takes (pixel - mean) / std with pixels from 0 to 255"
    add("--input_mean", type=typed(Levels), help=f"{own} (default: 127.5, or 0 if it normalises by itself)")
    add("--input_std", type=typed(Deviations), help="likewise (default: 127.5, or 1)")
    add("--channel_order", type=str.upper, choices=("RGB", "BGR"), help="likewise (default: RGB)")
    add("--mirror", type=typed(bool), help="add the mirror image's embedding (default: as the run trained)")
    add_setting(parser, "batch_size", Field(le=MAX_BATCH_SIZE))
    add_setting(parser, "device")
    add_landmarks_flag(parser)


def checked_checkpoint(flags: argparse.Namespace) -> Checkpoint:
    if not flags.checkpoint_dir:
        raise UserError("--checkpoint_dir is required")
    checkpoint = open_checkpoint(flags.checkpoint_dir)
    architecture = checkpoint.architecture
    _check_old_flags(flags, checkpoint.path, architecture.backbone, architecture.embedding_size)
    if checkpoint.manifest.network_obstacle and not flags.backbone:
        raise UserError(
            f"{checkpoint.path} does not hold its network ({checkpoint.manifest.network_obstacle:.300}). "
            f"If you trust that code, run it with --backbone {architecture.backbone}"
        )
    return checkpoint


def open_model(flags: argparse.Namespace) -> Model:
    """Join the launcher's job, if any, and load the one model that the flags name."""
    kind = _kind(flags)
    checkpoint = checked_checkpoint(flags) if kind == "checkpoint" else None
    landmarks = Landmarks(as_paths(flags.landmarks)) if flags.landmarks else None
    plsc.init(flags.device)
    from plsc.evaluation import Options
    from plsc.export import OnnxEmbedder, PaddleEmbedder
    from plsc.export.feeding import Feeding

    def model(embedder: "Embedder", source: Path, trained_with_mirror: bool) -> Model:
        mirror = trained_with_mirror if flags.mirror is None else flags.mirror
        return Model(
            embedder,
            mirror,
            checkpoint,
            source,
            Options(mirror, flags.batch_size, progress=True, landmarks=landmarks),
        )

    feeding = Feeding(flags.input_mean, flags.input_std, flags.channel_order)
    if checkpoint:
        _refuse_feeding(feeding, checkpoint.path)
        return model(checkpoint.embedder(), checkpoint.path, checkpoint.preprocessing.mirror)
    file = flags.onnx_file if kind == "onnx" else flags.model_file
    exported = (
        OnnxEmbedder(file, feeding) if kind == "onnx" else PaddleEmbedder(file, flags.params_file, feeding)
    )
    if record := exported.record:
        _refuse_feeding(feeding, file)
    _check_old_flags(flags, file, record.architecture.backbone if record else None, exported.embedding_size)
    # A model from elsewhere is taken for a face model, which the protocols mirror.
    return model(exported, file, record.preprocessing.mirror if record else True)


def _refuse_feeding(feeding: "Feeding", source: Path) -> None:
    for name in (name for name, value in vars(feeding).items() if value):
        raise UserError(
            f"--{name} is for a model from elsewhere, and {source} records its own; leave the flag out"
        )


def _kind(flags: argparse.Namespace) -> str:
    given = {
        "checkpoint": flags.checkpoint_dir,
        "paddle": flags.model_file or flags.params_file,
        "onnx": flags.onnx_file,
    }
    kinds = [kind for kind, file in given.items() if file]
    if flags.export_type and not flags.checkpoint_dir:
        if flags.export_type not in kinds:
            needed = "--onnx_file" if flags.export_type == "onnx" else "--model_file and --params_file"
            raise UserError(f"--export_type {flags.export_type} needs {needed}")
        kinds = [flags.export_type]
    if len(kinds) != 1:
        raise UserError(
            "give one model: --checkpoint_dir, or --model_file with --params_file, or --onnx_file"
        )
    if kinds == ["paddle"] and not (flags.model_file and flags.params_file):
        raise UserError("a Paddle model needs both --model_file and --params_file")
    return kinds[0]


def _check_old_flags(
    flags: argparse.Namespace, source: Path, backbone: str | None, embedding_size: int
) -> None:
    if not flags.is_static:
        raise UserError("--is_static False: plsc has only the static graph; leave the flag out")
    for name, actual in (("backbone", backbone), ("embedding_size", embedding_size)):
        given = getattr(flags, name)
        if given is not None and actual is not None and given != actual:
            raise UserError(f"--{name} is {given}, but {source} has {actual}; leave the flag out")
