"""How the commands show the warnings of the `plsc` logger. In Python, the caller's own logging decides."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)  # It keeps a progress bar whole.


_PRINTER = _Printer(logging.WARNING)


def print_warnings(command: str) -> None:
    _PRINTER.setFormatter(logging.Formatter(f"{command}: warning: %(message)s"))
    logger = logging.getLogger("plsc")
    logger.addHandler(_PRINTER)
    logger.propagate = False
    # Importing Paddle makes the root logger print INFO, at which matplotlib reports on its fonts.
    logging.getLogger("matplotlib").setLevel(logging.WARNING)


@contextmanager
def keeping_the_root_logger() -> Iterator[None]:
    """Paddle sets it to INFO and gives it a handler, when it is imported and when ranks meet."""
    root = logging.getLogger()
    level = root.level
    handlers = list(root.handlers)
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers
