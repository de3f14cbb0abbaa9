"""The flags by which validation, export and inference name a model, and opening it."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

import plsc
from plsc.checkpoint import Checkpoint, open_checkpoint
from plsc.commands.parser import Parser
from plsc.errors import UserError
from plsc.options.checking import FIELDS
from plsc.options.page import meaning

if TYPE_CHECKING:
    from plsc.evaluation import Embedder

# A batch of 112x112 images takes 150 MB per thousand, before any layer of the network.
MAX_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Model:
    embedder: "Embedder"
    mirror: bool
    checkpoint: Checkpoint | None = None


def typed(annotation: Any) -> Callable[[str], Any]:
    """An argparse `type` that reads a flag as the trainer reads a setting."""

    def convert(text: str) -> Any:
        try:
            return TypeAdapter(annotation).validate_python(text)
        except ValidationError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error.errors()[0]['msg']}") from None

    return convert


def add_setting(parser: Any, name: str, *limits: Any, **shown: str) -> None:
    """A flag with the type, the default and the meaning of the trainer's setting of that name."""
    field, shown = FIELDS[name], {"help": meaning(FIELDS[name]), **shown}
    declared: Any = Annotated[(field.annotation, field, *limits)]
    parser.add_argument(f"--{name}", type=typed(declared), default=field.default, **shown)


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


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
    add("--mirror", type=typed(bool), help="add the mirror image's embedding (default: as the run trained)")
    add_setting(parser, "batch_size", Field(le=MAX_BATCH_SIZE))
    add_setting(parser, "device")


def checked_checkpoint(flags: argparse.Namespace) -> Checkpoint:
    if not flags.checkpoint_dir:
        raise UserError("--checkpoint_dir is required")
    checkpoint = open_checkpoint(flags.checkpoint_dir)
    architecture = checkpoint.architecture
    _check_old_flags(flags, checkpoint.path, architecture.backbone, architecture.embedding_size)
    return checkpoint


def open_model(flags: argparse.Namespace) -> Model:
    """Join the launcher's job, if any, and load the one model that the flags name."""
    kind = _kind(flags)
    checkpoint = checked_checkpoint(flags) if kind == "checkpoint" else None
    plsc.init(flags.device)
    from plsc.evaluation import WeightsEmbedder
    from plsc.export import OnnxEmbedder, PaddleEmbedder

    if checkpoint:
        embedder = WeightsEmbedder(checkpoint.architecture, checkpoint.backbone_weights())
        mirror = checkpoint.preprocessing.mirror if flags.mirror is None else flags.mirror
        return Model(embedder, mirror, checkpoint)
    file = flags.onnx_file if kind == "onnx" else flags.model_file
    exported = OnnxEmbedder(file) if kind == "onnx" else PaddleEmbedder(file, flags.params_file)
    record = exported.record
    _check_old_flags(flags, file, record.architecture.backbone if record else None, exported.embedding_size)
    # A model from elsewhere is taken for a face model, which the protocols mirror.
    trained_with_mirror = record.preprocessing.mirror if record else True
    return Model(exported, trained_with_mirror if flags.mirror is None else flags.mirror)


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
