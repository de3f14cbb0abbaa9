"""An argument parser whose complaints are one line."""

import argparse
from typing import NoReturn

from plsc.errors import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(message)
