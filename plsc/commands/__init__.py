"""The command line: `plsc NAME` and `tools/NAME.py` both run `main` of the module NAME here."""

import importlib
import sys
from collections.abc import Sequence

from plsc import logs
from plsc.errors import UserError
from plsc.own_code import TRACEBACK

COMMANDS = (
    "train",
    "convert",
    "validation",
    "export",
    "inference",
    "search",
    "gallery",
    "dataset",
    "benchmark",
    "check",
)


def run(name: str, arguments: Sequence[str]) -> int:
    """Run one command and return its exit status; a user's mistake is one line and status 2."""
    logs.print_warnings(f"plsc {name}")
    try:
        return importlib.import_module(f"plsc.commands.{name}").main(arguments) or 0
    except UserError as error:
        cause = str(error)
    except OSError as error:
        if error.errno is None:  # not the system's, but Paddle's
            raise
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)
    except MemoryError as error:
        asked = str(error).split("Error Message Summary:")[-1].strip("-\n ")[:300]
        cause = f"out of memory; lower batch_size, or free some ({asked})"
    line, *trace = cause.partition(f"\n{TRACEBACK}")
    print(f"plsc {name}: {' '.join(line.splitlines())}{''.join(trace)}", file=sys.stderr)
    return 2


def main() -> int:
    name, *arguments = sys.argv[1:] or [""]
    if name in COMMANDS:
        return run(name, arguments)
    usage = f"usage: plsc {{{','.join(COMMANDS)}}} [--help]"
    if name in ("-h", "--help"):
        print(usage)
        return 0
    print(f"plsc: no command {name!r}; {usage}" if name else usage, file=sys.stderr)
    return 2
