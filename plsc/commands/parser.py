"""An argument parser whose complaints are one line, and the types of its flags."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from plsc.commands import COMMANDS
from plsc.errors import UserError
from plsc.settings.checking import FIELDS, meaning, shown_default


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def command_parser(name: str, more: str = "") -> Parser:
    return Parser(f"plsc {name}", f"{COMMANDS[name]} {more}")


def add_action(actions: Any, name: str, summary: str) -> Parser:
    """A subcommand, such as the `pack` of `plsc dataset pack`."""
    parser: Parser = actions.add_parser(name, help=summary, description=summary)
    return parser


def setting_help(name: str, with_default: bool = True) -> str:
    text = meaning(FIELDS[name])
    default = shown_default(FIELDS[name])
    if with_default and default:
        text += f" Default: {default}."
    return text.replace("%", "%%")


def typed(annotation: Any) -> Callable[[str], Any]:
    """An argparse `type` that reads a flag as the trainer reads a setting."""

    def convert(text: str) -> Any:
        try:
            return TypeAdapter(annotation).validate_python(text)
        except ValidationError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error.errors()[0]['msg']}") from None

    return convert


def add_setting(parser: Any, name: str, *limits: Any, **shown: Any) -> None:
    """A flag with the type, the default and the meaning of the trainer's setting of that name."""
    field = FIELDS[name]
    shown = {"help": setting_help(name, "default" not in shown), "default": field.default, **shown}
    declared: Any = Annotated[(field.annotation, field, *limits)]
    parser.add_argument(f"--{name}", type=typed(declared), **shown)


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))
