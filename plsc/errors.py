"""The errors that a caller may want to catch."""


class UserError(ValueError):
    """A bad setting, file or label. Commands print its one-line message and exit with status 2."""


class Aborted(Exception):
    """A run did not reach its last step, through no mistake in its settings."""

    def __init__(self, reason: str, status: int = 1) -> None:
        super().__init__(reason)
        self.status = status
