"""A run's records, in metrics.jsonl, in VisualDL and on the console."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from plsc.checkpoint.agreement import on_first_rank
from plsc.distributed import job
from plsc.errors import UserError
from plsc.settings import Settings
from plsc.training.reporting.console import Console
from plsc.training.reporting.dashboard import Dashboard
from plsc.training.reporting.metrics import MetricsFile, Record


class Journal:
    """Call on every rank. Rank 0 writes."""

    def __init__(self, settings: Settings, console: Console, last_kept_step: int) -> None:
        output = settings.output_folder
        logdir = Path(settings.logdir or output / "visualdl")
        self._console = console
        self._metrics = MetricsFile(output)
        self._writing = f"write the logs in {output} and {logdir}"
        self._dashboard: Dashboard | None = None

        def begin() -> None:
            self._metrics.rewind(last_kept_step)
            self._dashboard = Dashboard(logdir, output, self._metrics.records())

        on_first_rank(begin, self._writing)

    def add(self, record: Record) -> None:
        """It waits for no other rank, so only rank 0 learns of a failure."""
        record["time"] = round(time.time(), 3)
        if not self._dashboard:
            return
        try:
            self._metrics.append(record)
            self._dashboard.add(record)
            if record["step"]:
                self._console.show(record)
        except OSError as error:
            raise UserError(f"cannot {self._writing}: {error.strerror or error}") from error

    def project(self, step: int, projection: Callable[[], tuple[np.ndarray, list[str]]]) -> None:
        """Add the embedding projection. A failure is ignored, since a picture is no reason to end a run."""
        if self._dashboard:
            with suppress(OSError, UserError):
                self._dashboard.project(step, *projection())

    def validations(self) -> list[Record]:
        """On rank 0, the records that have scores."""
        return [each for each in self._metrics.records() if "validation" in each] if job.rank() == 0 else []

    def sync(self) -> None:
        """Logs that cannot be written are no reason to lose the weights."""
        if self._dashboard:
            with suppress(OSError):
                self._metrics.sync()

    def close(self) -> None:
        if self._dashboard:
            with suppress(OSError):
                self._dashboard.close()
