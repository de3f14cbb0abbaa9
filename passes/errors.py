class PassError(Exception):
    """A pass cannot rewrite the program safely. The message says why, and the program is unchanged."""
