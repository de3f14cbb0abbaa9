"""A measurement in new processes, so that it inherits no heap, threads or compiled code from another."""

import fcntl
import os
import pickle
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plsc import launcher
from plsc.errors import UserError
from plsc.own_code import TRACEBACK

_CALL = "call.pickle"


class Failed(Exception):
    """The call raised an error, or its process ended without a result."""


@dataclass(frozen=True)
class Outcome:
    value: Any  # of rank 0
    resident_bytes: int  # the peaks of all ranks together


def in_own_process(
    call: Callable[[], object], ranks: int = 1, variables: Mapping[str, str] | None = None
) -> Outcome:
    """Run `call` on every rank, in an empty working folder. It must be importable, as must its result."""
    environment = {**launcher.child_environment(), **(variables or {}), "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as name, open(Path(name, _CALL), "wb") as request:
        folder = Path(name)
        request.write(pickle.dumps(call))
        request.flush()
        fcntl.flock(request, fcntl.LOCK_EX)  # The ranks live only as long as this lock is held.
        command = [*launcher.command(ranks, "log"), __file__]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        files = [folder / f"{rank}.pickle" for rank in range(ranks)]
        if done.returncode or not all(file.exists() for file in files):
            raise Failed(_cause(folder, done))
        outcomes = [pickle.loads(file.read_bytes()) for file in files]
    return Outcome(outcomes[0][0], sum(peak for _, peak in outcomes))


def _cause(folder: Path, done: subprocess.CompletedProcess[str]) -> str:
    errors = {file.read_text() for file in folder.glob("*.error")}
    if errors:
        return "; ".join(sorted(errors))  # One rank's error makes the others fail with another.
    ending = f"its process {launcher.how_it_ended(done.returncode)}"
    lines = done.stderr.strip().splitlines()
    return f"{ending}; its last output was: {lines[-1]}" if lines else ending


def _end_with_the_caller(folder: Path) -> None:
    """A measurement that outlived its caller would slow down the next one."""
    try:
        with open(folder / _CALL, "rb") as request:
            fcntl.flock(request, fcntl.LOCK_SH)
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os._exit(1)


def _serve(folder: Path) -> None:
    threading.Thread(target=_end_with_the_caller, args=(folder,), daemon=True).start()
    try:
        value = pickle.loads((folder / _CALL).read_bytes())()
    except Exception as error:
        text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        one_line = " ".join(text.partition(TRACEBACK)[0].split())
        (folder / f"{launcher.rank()}.error").write_text(one_line)
        raise
    outcome = (value, launcher.peak_resident_bytes())
    (folder / f"{launcher.rank()}.pickle").write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve(Path.cwd())
