class PassError(Exception):
    """A pass cannot do its job safely. The message gives the reason; the program is as it was."""
