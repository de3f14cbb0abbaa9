"""A measurement in new processes, so that it inherits no heap, threads or compiled code from another."""

import pickle
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plsc import launcher

_CALL = "call.pickle"


class Failed(Exception):
    """The process ended with an error, whose last line is the message."""


@dataclass(frozen=True)
class Outcome:
    value: Any  # of rank 0
    resident_bytes: int  # the peaks of all ranks together


def in_own_process(
    call: Callable[[], object], ranks: int = 1, variables: Mapping[str, str] | None = None
) -> Outcome:
    """Run `call` on every rank, in an empty working folder. It must be importable, as must its result."""
    environment = {**launcher.child_environment(), **(variables or {}), "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / _CALL).write_bytes(pickle.dumps(call))
        command = [*launcher.command(ranks, "log"), __file__]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            lines = done.stderr.strip().splitlines()
            raise Failed(lines[-1] if lines else f"status {done.returncode}")
        outcomes = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(ranks)]
    return Outcome(outcomes[0][0], sum(peak for _, peak in outcomes))


def _serve(folder: Path) -> None:
    value = pickle.loads((folder / _CALL).read_bytes())()
    outcome = (value, launcher.peak_resident_bytes())
    (folder / f"{launcher.rank()}.pickle").write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve(Path.cwd())
