"""metrics.jsonl: one JSON object for each logged step, and each step once however often a run resumes."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"

Record = dict[str, Any]


class MetricsFile:
    def __init__(self, output: Path) -> None:
        self.path = output / METRICS

    def rewind(self, step: int) -> None:
        """Drop the records after `step`, which will be run again, and a last line that a kill cut short."""
        end = 0
        for record, after in self._lines():
            if record["step"] > step:
                break
            end = after
        with self.path.open("ab") as file:
            file.truncate(end)

    def records(self) -> Iterator[Record]:
        return (record for record, _ in self._lines())

    def append(self, record: Record) -> None:
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        with self.path.open("ab", buffering=0) as file:
            start = file.tell()
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError:
                # A disk can fill in the middle of a line.
                file.truncate(start)
                raise

    def sync(self) -> None:
        """Call it before a checkpoint, so that no power cut leaves the checkpoint ahead of its records."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def _lines(self) -> Iterator[tuple[Record, int]]:
        """Each whole record, and the offset after it."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if line.endswith(b"\n") and isinstance(record, dict) and "step" in record:
                    yield record, file.tell()
