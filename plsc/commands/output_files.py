"""A command's output file: refused before the long work if it cannot be written, or is not ours."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from plsc.errors import UserError


def check_replaceable(file: Path, suffix: str, is_own: Callable[[Path], bool]) -> None:
    """`is_own` recognises what this command writes, in this release and in earlier ones."""
    check_writable(file, suffix)
    try:
        if not file.exists():
            return
        is_free = file.is_file() and (file.stat().st_size == 0 or is_own(file))
    except OSError as error:
        raise UserError(
            f"cannot read {file}, so it will not be replaced: {error.strerror or error}"
        ) from None
    if not is_free:
        raise UserError(
            f"{file} is not an unchanged output of this command, so it will not be replaced; remove it or "
            "choose another name"
        )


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
