"""The error for mistakes that a user can put right."""


class UserError(ValueError):
    """A bad setting, file or label. Commands print its one-line message and exit with status 2."""
