"""All that a run reports: the console, metrics.jsonl, VisualDL and a copy of its settings."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import yaml

from plsc.checkpoint.agreement import on_first_rank
from plsc.settings import Settings
from plsc.training.console import Console
from plsc.training.dashboard import Dashboard
from plsc.training.metrics import MetricsFile, Record
from plsc.training.origin import recorded


class Journal:
    """Call on every rank. Rank 0 writes, and if it cannot, all stop with the reason."""

    def __init__(self, settings: Settings, console: Console, step: int) -> None:
        self.console = console
        output = settings.output_folder
        logdir = Path(settings.logdir or output / "visualdl")
        self._metrics = MetricsFile(output)
        self._writing = f"write the logs in {output} and {logdir}"
        self._dashboard: Dashboard | None = None

        def begin() -> None:
            (output / "settings.yaml").write_text(yaml.safe_dump(recorded(settings), sort_keys=False))
            self._metrics.rewind(step or -1)  # Step 0 is the score before training.
            self._dashboard = Dashboard(logdir, output, self._metrics.records())

        on_first_rank(begin, self._writing)

    def add(self, record: Record) -> None:
        record = {**record, "time": round(time.time(), 3)}

        def write() -> None:
            self._metrics.append(record)
            if self._dashboard:
                self._dashboard.add(record)
            if record["step"]:
                self.console.show(record)

        on_first_rank(write, self._writing)

    def project(self, step: int, projection: Callable[[], tuple[np.ndarray, list[str]]]) -> None:
        def write() -> None:
            if self._dashboard:
                self._dashboard.project(step, *projection())

        on_first_rank(write, self._writing)

    def first_scores(self) -> Record:
        """Those from before training, if the run has them."""
        first = on_first_rank(lambda: next(self._metrics.records(), {}), self._writing)
        return first.get("validation", {}) if first.get("step") == 0 else {}

    def sync(self) -> None:
        on_first_rank(self._metrics.sync, self._writing)

    def close(self) -> None:
        if self._dashboard:
            with suppress(OSError):
                self._dashboard.close()
