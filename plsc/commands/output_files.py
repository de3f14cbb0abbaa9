"""A command's output file: refused before the long work if it cannot be written."""

import os
import tempfile
from pathlib import Path

from plsc.errors import UserError


def check_writable(file: Path, suffix: str) -> None:
    if os.path.isdir(file):
        raise UserError(f"{file} is a folder; give the name of a {suffix} file")
    # Two flags swapped would otherwise replace an image or a label list.
    if os.path.exists(file) and file.suffix.lower() != suffix:
        raise UserError(f"{file} exists and is not a {suffix} file, so it will not be replaced")
    check_writable_folder(file.parent)


def check_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}") from None
