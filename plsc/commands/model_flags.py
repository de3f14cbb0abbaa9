"""The flags by which commands name a model and describe its images, and opening that model."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

import plsc
from plsc import launcher
from plsc.checkpoint import Checkpoint, folder, open_checkpoint
from plsc.commands.parser import Parser, add_setting, path, typed
from plsc.data import Hints, hints
from plsc.data.landmarks import Landmarks
from plsc.errors import UserError
from plsc.models import loading
from plsc.models.model import Model
from plsc.preprocessing import MODEL_SETTINGS, with_preset
from plsc.settings.values import Paths, as_paths

# A batch of 112x112 images takes 150 MB per thousand, before any layer of the network.
MAX_BATCH_SIZE = 4096


def say_which(model: Model | Checkpoint) -> None:
    """A run's folder stands for its newest checkpoint, which need not be its best."""
    checkpoint = model.checkpoint if isinstance(model, Model) else model
    if launcher.rank() > 0:
        return
    if checkpoint:
        best, _ = folder.best(checkpoint.path.parent) or (checkpoint.path, None)
        other = "" if best.samefile(checkpoint.path) else f"; the run's best is {best}"
        print(f"Used the checkpoint {checkpoint.path}{other}", file=sys.stderr)
    elif isinstance(model, Model) and not model.backbone:
        print(f"Gave the model {model.preprocessing.describe()}", file=sys.stderr)


def add_hint_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Reading a dataset", "For files that could be read in several ways.")
    for name in hints.SETTINGS:
        add_setting(group, name)


def hints_of(flags: argparse.Namespace) -> Hints:
    return Hints.of(flags, has_landmarks=bool(flags.landmarks))


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "Preprocessing", "For a model from another project, if its files do not record its preprocessing."
    )
    for name in MODEL_SETTINGS:
        add_setting(group, name, default=None)


def given_input(flags: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(flags, name, None) for name in (*MODEL_SETTINGS, "mirror")}
    return with_preset({name: value for name, value in values.items() if value is not None})


def landmarks_of(flags: argparse.Namespace) -> Landmarks | None:
    if not flags.landmarks:
        return None
    return Landmarks(as_paths([file for each in flags.landmarks for file in each]))


def add_landmarks_flag(parser: Any) -> None:
    meaning = "Align the faces first. Give one or more text files with five landmarks for each image."
    parser.add_argument(
        "--landmarks", type=typed(Paths), nargs="+", action="extend", default=[], metavar="FILE", help=meaning
    )


def add_checkpoint_flags(parser: Parser, section: Any = None) -> None:
    meaning = "A checkpoint's folder, or a run's output folder for its newest checkpoint."
    (section or parser).add_argument("--checkpoint_dir", type=path, metavar="RUN", help=meaning)
    old = parser.add_argument_group("From arcface_paddle", "If given, these must agree with the model.")
    add_setting(old, "is_static")
    old.add_argument("--backbone", help="The backbone. As module:Class, it also allows that import.")
    old.add_argument("--embedding_size", type=int, help="The number of dimensions of an embedding.")


def add_model_flags(parser: Parser) -> None:
    section = parser.add_argument_group("Model", "Give one model. --model takes every kind.")
    add = section.add_argument
    add(
        "--model",
        type=path,
        help="A run, a checkpoint, an exported model, an ONNX file, or published weights.",
    )
    add("--onnx_file", type=path, metavar="FILE", help="An ONNX model.")
    add("--model_file", type=path, metavar="FILE", help="A Paddle Inference model's .json or .pdmodel file.")
    add("--params_file", type=path, metavar="FILE", help="That model's .pdiparams file.")
    add("--export_type", choices=("paddle", "onnx"), help="Which to use, if both kinds of file are given.")
    add_input_flags(parser)
    add_checkpoint_flags(parser, section)
    add(
        "--mirror",
        type=typed(bool),
        metavar="BOOL",
        help="Add the flipped image's embedding. Default: True if the model was trained with flipping.",
    )
    add_setting(section, "batch_size", Field(le=MAX_BATCH_SIZE))
    add_setting(section, "device")
    add_landmarks_flag(section)


def checked_checkpoint(flags: argparse.Namespace) -> Checkpoint:
    if not flags.checkpoint_dir:
        raise UserError("--checkpoint_dir is required")
    checkpoint = open_checkpoint(flags.checkpoint_dir)
    architecture = checkpoint.architecture
    _check_old_flags(flags, checkpoint.path, architecture.backbone, architecture.embedding_size)
    if not checkpoint.manifest.network:
        checkpoint.require_named(flags.backbone)
    return checkpoint


def open_model(flags: argparse.Namespace) -> Model:
    """Join the launcher's job, if any, and load the one model that the flags name."""
    kind = _kind(flags)
    given = given_input(flags)
    checkpoint = checked_checkpoint(flags) if kind == "checkpoint" else None
    if launcher.ranks() > 1 or flags.device == "gpu":
        plsc.init(flags.device)
    if checkpoint:
        model = loading.from_checkpoint(checkpoint, given, flags.device, flags.backbone)
    elif kind == "onnx":
        model = loading.from_onnx(flags.onnx_file, given, flags.device)
    elif kind == "paddle":
        model = loading.from_paddle(flags.model_file, flags.params_file, given, flags.device)
    else:
        model = loading.load(flags.model, device=flags.device, backbone=flags.backbone, **given)
    _check_old_flags(flags, model.source, model.backbone, model.embedding_size)
    return replace(model, batch_size=flags.batch_size)


def _kind(flags: argparse.Namespace) -> str:
    given = {
        "checkpoint": flags.checkpoint_dir,
        "paddle": flags.model_file or flags.params_file,
        "onnx": flags.onnx_file,
        "any": flags.model,
    }
    kinds = [kind for kind, file in given.items() if file]
    if flags.export_type and not flags.checkpoint_dir:
        if flags.export_type not in kinds:
            needed = "--onnx_file" if flags.export_type == "onnx" else "--model_file and --params_file"
            raise UserError(f"--export_type {flags.export_type} needs {needed}")
        kinds = [flags.export_type]
    if len(kinds) != 1:
        raise UserError(
            "give one model: --model, --checkpoint_dir, or --model_file with --params_file, or --onnx_file"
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
