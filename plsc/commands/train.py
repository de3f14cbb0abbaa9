"""`plsc train`: one flag for each setting, over a recipe."""

import argparse
import sys
from collections.abc import Sequence
from typing import get_origin

from plsc.commands.parser import Parser
from plsc.declarations.groups import GROUPS
from plsc.declarations.page import meaning, shown_default
from plsc.errors import Aborted, UserError
from plsc.settings import Settings, load_settings
from plsc.settings.recipe import Text, text_or_none
from plsc.training.run import run_with


def main(arguments: Sequence[str]) -> int:
    settings = read_settings(arguments)
    try:
        run_with(settings)
    except Aborted as reason:
        print(f"plsc train: {reason}", file=sys.stderr)
        return reason.status
    except KeyboardInterrupt:
        print("plsc train: interrupted; --resume True continues from the last checkpoint", file=sys.stderr)
        return 130
    return 0


def read_settings(arguments: Sequence[str]) -> Settings:
    known, rest = _parser().parse_known_args(arguments)
    flags: dict[str, Text] = {}
    for name, text in vars(known).items():
        if isinstance(text, list) and len(text) == 1:
            (text,) = text
        flags[name] = text_or_none(text) if isinstance(text, str) else text
    if rest and not rest[0].startswith("--"):
        raise UserError(f"unexpected {rest[0]!r}: give a setting as --NAME VALUE, a recipe as --config_file")
    if rest:
        # An unknown flag is refused like an unknown name in a recipe, with the nearest known one.
        flags[rest[0].partition("=")[0].removeprefix("--")] = None
    del flags["config_file"]
    return load_settings(known.config_file, flags)


def _parser() -> Parser:
    parser = Parser("plsc train", "Train a backbone and a Partial FC head. Flags win over the recipe.")
    parser.usage = "plsc train --config_file RECIPE [--SETTING VALUE ...]"
    parser.add_argument("--config_file", metavar="RECIPE", help="A YAML file, or a bundled recipe's name.")
    for group in GROUPS:
        section = parser.add_argument_group(group.__doc__)
        for name, field in group.model_fields.items():
            is_list = get_origin(field.annotation) is list
            is_switch = field.annotation in (bool, bool | None)
            shown = shown_default(field) and f" Default: {shown_default(field)}."
            section.add_argument(
                f"--{name}",
                nargs="+" if is_list else "?" if is_switch else None,
                const="True" if is_switch else None,
                default=argparse.SUPPRESS,
                metavar="A,B" if is_list else "BOOL" if is_switch else "VALUE",
                help=f"{meaning(field)}{shown}".replace("%", "%%"),
            )
    return parser
