"""`plsc train`: one flag for each setting, over a recipe."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, get_origin

from plsc.commands.parser import Parser, command_parser, setting_help
from plsc.errors import Aborted, UserError
from plsc.settings import Layers
from plsc.settings.checking import FIELDS
from plsc.settings.groups import GROUPS
from plsc.settings.recipe import Text, bundled_names, text_or_none
from plsc.training.run import run_with

_COMMON = (
    "data_dir",
    "output",
    "pretrained",
    "backbone",
    "batch_size",
    "train_num",
    "lr",
    "loss",
    "sample_ratio",
    "val_targets",
    "resume",
    "dry_run",
)


def main(arguments: Sequence[str]) -> int:
    layers = read_layers(arguments)
    try:
        run_with(layers, owns_the_process=True)
    except Aborted as reason:
        print(f"plsc train: {reason}", file=sys.stderr)
        return reason.status
    except KeyboardInterrupt:
        print("plsc train: interrupted; --resume True continues from the last checkpoint", file=sys.stderr)
        return 130
    return 0


def read_layers(arguments: Sequence[str]) -> Layers:
    known, rest = _parser().parse_known_args(arguments)
    flags: dict[str, Text] = {}
    for name, text in vars(known).items():
        if isinstance(text, list) and len(text) == 1:
            (text,) = text
        flags[name] = text_or_none(name, text) if isinstance(text, str) else text
    if rest and not rest[0].startswith("--"):
        raise UserError(f"unexpected {rest[0]!r}: give a setting as --NAME VALUE, a recipe as --config_file")
    if rest:
        # An unknown flag is refused like an unknown name in a recipe, with the nearest known one.
        flags[rest[0].partition("=")[0].removeprefix("--")] = None
    del flags["config_file"]
    return Layers.read(known.config_file, flags)


def _parser() -> Parser:
    parser = command_parser("train", "A recipe is a YAML file of settings, and a flag overrides the recipe.")
    parser.usage = "plsc train --config_file RECIPE [--SETTING VALUE ...]"
    common = parser.add_argument_group(
        "Common settings", "Most runs need only these. The defaults apply where the recipe has no value."
    )
    recipes = ", ".join(bundled_names())
    common.add_argument(
        "--config_file", metavar="RECIPE", help=f"A recipe's path, or a bundled recipe's name: {recipes}."
    )
    for name in _COMMON:
        _add_flag(common, name)
    for group in GROUPS:
        section = parser.add_argument_group(group.__doc__)
        for name in group.model_fields:
            if name not in _COMMON:
                _add_flag(section, name)
    return parser


def _add_flag(section: Any, name: str) -> None:
    annotation = FIELDS[name].annotation
    add = partial(section.add_argument, f"--{name}", default=argparse.SUPPRESS, help=setting_help(name))
    if get_origin(annotation) is list:
        add(nargs="+", metavar="A,B")
    elif annotation in (bool, bool | None):
        add(nargs="?", const="True", metavar="BOOL")
    else:
        add(metavar="VALUE")
