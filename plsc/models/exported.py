"""What the runtimes of exported models share."""

import math
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from plsc.convert.record import Record
from plsc.errors import UserError
from plsc.preprocessing import Preprocessing


class ExportedEmbedder(ABC):
    """`record` is None if plsc did not export the model. `batch` is its batch size, if that is fixed."""

    def __init__(self, record: Record | None, fed: Preprocessing, batch: int | None) -> None:
        self.record = record
        self.fed = fed
        self.image_size = fed.image_size
        self._batch = batch
        shape = self(fed.examples(3)).shape
        if len(shape) != 2 or shape[0] != 3:
            raise ValueError(f"3 images give an output of shape {list(shape)}")
        self.embedding_size: int = shape[1]

    @abstractmethod
    def _run(self, images: np.ndarray) -> np.ndarray: ...

    def __call__(self, images: np.ndarray) -> np.ndarray:
        if self._batch is None:
            rows = np.atleast_2d(self._run(images))  # A Squeeze without axes also drops a batch of one.
        else:
            batches = math.ceil(len(images) / self._batch)
            filled = np.resize(images, (batches, self._batch, *images.shape[1:]))
            rows = np.concatenate([np.atleast_2d(self._run(part)) for part in filled])[: len(images)]
        return rows[..., 0, 0] if rows.shape[2:] == (1, 1) else rows


def require_files(*paths: Path) -> None:
    for path in paths:
        if not path.is_file():
            problem = "is a folder, not a model file" if path.exists() else "does not exist"
            raise UserError(f"{path} {problem}")
