"""The errors that a caller may want to catch."""


class UserError(ValueError):
    """A `ValueError` for a bad setting, file or label. A command prints it and exits with status 2."""


class Aborted(Exception):
    """A run ended early because it was stopped, diverged, or lost a process.

    `status` is the exit status that `plsc train` would have.
    """

    def __init__(self, reason: str, status: int = 1) -> None:
        super().__init__(reason)
        self.status = status
