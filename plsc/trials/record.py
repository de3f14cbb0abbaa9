"""Whether a family of kernels has agreed with the built-in ops on this card and build. The answer is kept."""

import hashlib
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from plsc import device, launcher
from plsc.cache import cache_folder
from plsc.distributed import job

_PASSED = "passed"
_MOST_SECONDS = 600  # The update's trial may have to build and try the head first.


def failure(family: str) -> str | None:
    """The first failure on any rank. Among ranks with the same host and kind of card, one runs the trial."""
    cards = job.all_gather_json([socket.gethostname(), device.current().description()])
    is_first_of_its_kind = cards.index(cards[job.rank()]) == job.rank()
    own = Trial(family).failure() if is_first_of_its_kind else None
    return next(filter(None, job.all_gather_json(own)), None)


@dataclass(frozen=True)
class Trial:
    family: str

    def failure(self) -> str | None:
        """None if it has passed. Without an earlier answer, the comparison is run now."""
        try:
            if not self._record.exists():
                self._record.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(self._record.with_suffix(".lock")):
                    accident = None if self._record.exists() else self._run()
                    if accident:
                        return accident
            verdict = self._record.read_text()
        except OSError as error:
            return f"cannot keep its result in {self._record.parent}: {error.strerror}"
        return None if verdict == _PASSED else verdict

    def remember(self, disagreement: str | None) -> None:
        self._record.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self._record.with_suffix(f".{launcher.rank()}")
        unfinished.write_text(disagreement or _PASSED)
        unfinished.replace(self._record)

    def forget(self) -> None:
        self._record.unlink(missing_ok=True)

    @property
    def _record(self) -> Path:
        card = hashlib.sha256(device.current().description().encode()).hexdigest()[:12]
        return cache_folder() / f"{device.current().load_kernels(self.family)}-{card}.verdict"

    def _run(self) -> str | None:
        """Run the comparison in a process of its own, since a faulty kernel leaves the GPU unusable.

        Returns what went wrong if there is no verdict. That is not kept: the card may just have been busy.
        """
        log = self._record.with_suffix(".trial.log")
        with log.open("wb") as output:
            try:
                status = subprocess.call(
                    [sys.executable, "-m", "plsc.trials", self.family],
                    env=launcher.child_environment(),
                    stdout=output,
                    stderr=output,
                    timeout=_MOST_SECONDS,
                )
            except subprocess.TimeoutExpired:
                return f"it took over {_MOST_SECONDS} s; see {log}"
        return f"{_cause(log.read_text(errors='replace'), status)}; see {log}" if status else None


def _cause(printed: str, status: int) -> str:
    """Paddle prints an op's error some lines before the end, where it only names the op."""
    errors = [line.strip() for line in printed.splitlines() if "Error:" in line]
    return errors[-1] if errors else f"it ended with status {status}"
