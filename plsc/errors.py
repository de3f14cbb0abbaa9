"""The errors that a caller may want to catch."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A `ValueError` for a bad setting, file or label. A command prints it and exits with status 2."""


class Aborted(Exception):
    """A run ended early because it was stopped, diverged, or lost a process.

    `status` is the exit status that `plsc train` would have.
    """

    def __init__(self, reason: str, status: int = 1) -> None:
        super().__init__(reason)
        self.status = status


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Turn any error into a `UserError`. Paddle's and onnxruntime's have no narrower common class."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        words = " ".join(str(error).split("Error Message Summary:")[-1].split()).strip("- ")
        raise UserError(f"{problem}: {words:.300}") from error
