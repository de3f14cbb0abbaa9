"""The run as VisualDL shows it: the records of metrics.jsonl as curves, and an embedding projection."""

import functools
import os
import tempfile
import threading
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from passes import ir
from plsc.importing import late_imports
from plsc.training.reporting.advice import HEALTH
from plsc.training.reporting.metrics import Record

_expand = os.path.expanduser
_TAGS = {
    "loss": "train/loss",
    "extra_loss": "train/extra_loss",
    "teacher_cosine": "train/teacher_cosine",
    "lr": "train/lr",
    **{name: f"train/{name}" for name in HEALTH},
    "loss_scale": "train/loss_scale",
    "skipped_steps": "train/skipped_steps",
    "images_per_second": "speed/images_per_second",
    "step_seconds": "speed/step_seconds",
    "data_wait_seconds": "speed/data_wait_seconds",
}


@functools.cache
def _writer_class() -> Any:
    """Importing VisualDL takes a second, which only rank 0 should spend, and writes to the home folder."""
    importer = threading.get_ident()

    def without_home(path: Any) -> Any:
        return folder if path == "~" and threading.get_ident() == importer else _expand(path)

    with (
        late_imports(),
        tempfile.TemporaryDirectory() as folder,
        ir.replaced(os.path, "expanduser", without_home),
    ):
        from visualdl import LogWriter
    return LogWriter


class Dashboard:
    def __init__(self, logdir: Path, output: Path, earlier: Iterable[Record]) -> None:
        # VisualDL reads one file of a folder and cannot take steps back, so a resume writes it anew.
        # The name keeps it apart from the files of other runs that share `logdir`.
        name = f"vdlrecords.{zlib.crc32(bytes(output.resolve())):010d}.log"
        logdir.mkdir(parents=True, exist_ok=True)
        (logdir / name).unlink(missing_ok=True)
        self._writer = _writer_class()(str(logdir), file_name=name, display_name=output.resolve().name)
        for record in earlier:
            self.add(record)

    def add(self, record: Record) -> None:
        points = {tag: record.get(key) for key, tag in _TAGS.items()}
        for target, summary in record.get("validation", {}).items():
            # VisualDL refuses a percent sign in a tag.
            points.update({f"{target}/{key}".replace("%", "_"): value for key, value in summary.items()})
        for tag, value in points.items():
            if value is not None:
                self._writer.add_scalar(tag, value, record["step"], round(1000 * record.get("time", 0)))

    def project(self, step: int, embeddings: np.ndarray, labels: Sequence[str]) -> None:
        self._writer.add_embeddings(f"step {step}", mat=embeddings, metadata=list(labels))

    def close(self) -> None:
        self._writer.close()
