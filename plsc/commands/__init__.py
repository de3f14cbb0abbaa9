"""The command line: `plsc NAME` and `tools/NAME.py` both run `main` of the module NAME here."""

import importlib
import io
import sys
from collections.abc import Sequence

from plsc import __version__, logs
from plsc.errors import UserError
from plsc.own_code import TRACEBACK

COMMANDS = {
    "train": "Train, fine-tune or distil an embedding model.",
    "validation": "Score a model on validation sets, or list training images that may be mislabelled.",
    "export": "Export a checkpoint to ONNX, Paddle Inference or arcface_torch.",
    "inference": "Compute the embeddings of images, or compare two images.",
    "gallery": "Enrol identities in a gallery file, remove them or list them.",
    "search": "Find each image's nearest identities in a gallery, and write them to a CSV file.",
    "dataset": "Inspect or pack a dataset, find its duplicate classes, or generate one from fonts.",
    "convert": "Convert another trainer's weights, a Hugging Face model or an ONNX file to a checkpoint.",
    "check": "Test this machine's devices, communication and kernels before a long run.",
    "benchmark": "Time training steps on this machine.",
}


def run(name: str, arguments: Sequence[str]) -> int:
    """Run one command and return its exit status; a user's mistake is one line and status 2."""
    logs.print_warnings(f"plsc {name}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may have letters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return importlib.import_module(f"plsc.commands.{name}").main(arguments) or 0
    except UserError as error:
        cause = str(error)
    except OSError as error:
        if error.errno is None:  # Paddle raised it, not the operating system.
            raise
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)
    except MemoryError as error:
        asked = str(error).split("Error Message Summary:")[-1].strip("-\n ")[:300]
        cause = f"out of memory; lower batch_size, or free some memory ({asked})"
    line, *trace = cause.partition(f"\n{TRACEBACK}")
    print(f"plsc {name}: {' '.join(line.splitlines())}{''.join(trace)}", file=sys.stderr)
    return 2


def main() -> int:
    name, *arguments = sys.argv[1:] or [""]
    if name in COMMANDS:
        return run(name, arguments)
    if name in ("-h", "--help", "--version"):
        print(f"plsc {__version__}" if name == "--version" else _help())
        return 0
    unknown = f"plsc: there is no command {name!r}; the commands are {', '.join(COMMANDS)}"
    print(unknown if name else _help(), file=sys.stderr)
    return 2


def _help() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: plsc COMMAND [OPTIONS]\n\n"
        "Train embedding models on up to millions of classes, and search with them.\n\n"
        f"commands:\n{commands}\n\n"
        "`plsc COMMAND --help` lists a command's options, and `plsc --version` prints the version.\n"
        "For a first run that needs no data, try: plsc train --config_file quickstart"
    )
