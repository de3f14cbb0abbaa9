"""Time the tables of docs/reference/performance.md, and record them. Run nothing else meanwhile.

The peers need `make peers`, and `pip install faiss-cpu timm torchvision transformers`.
"""

import argparse
import sys
from importlib import metadata
from pathlib import Path

import plsc
from benchmarks import results
from benchmarks.harness import figures
from benchmarks.suites import TABLES
from plsc import launcher
from plsc.device.cpu import Cpu
from plsc.timing.processes import Failed

_PACKAGES = ("paddlepaddle", "torch", "onnxruntime", "numpy", "faiss-cpu", "timm", "transformers")


def versions() -> str:
    installed = {each.name: each.version for each in metadata.distributions()}
    found = [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    return ", ".join([f"plsc {plsc.__version__}", *found])


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"Any of {', '.join(TABLES)}. Default: all of them.")
    parser.add_argument("--match", default="", help="Time only the cases whose name has this text.")
    parser.add_argument("--rounds", type=int, default=3, help="How many times each case is run. Default: 3.")
    parser.add_argument("--results", type=Path, default=results.FILE, help="The CSV file to update.")
    given = parser.parse_args()
    if unknown := [name for name in given.tables if name not in TABLES]:
        parser.error(f"there is no table {unknown[0]!r}; the tables are {', '.join(TABLES)}")
    if given.rounds < 1:
        parser.error("--rounds must be 1 or more")
    tables = {
        name: [case for case in TABLES[name]() if given.match in case.name] for name in given.tables or TABLES
    }
    if not any(tables.values()):
        parser.error(f"no case has {given.match!r} in its name")
    try:
        results.record([], given.results)
    except plsc.UserError as error:
        parser.error(str(error))

    machine = f"{Cpu().description()}, {launcher.default_threads()} threads"
    status = 0
    for name, cases in tables.items():
        measured: list[results.Figure] = []
        for case in cases:
            try:
                measured += figures(name, case, given.rounds, machine, versions())
            except Failed as error:
                print(f"FAILED: {error}", file=sys.stderr)
                status = 1
            results.record(measured, given.results)
        if measured:
            print(f"\n{name}\n\n{results.markdown(measured)}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
