"""What every kind of validation set is given, and what it gives back."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from plsc.evaluation.roc import Roc
from plsc.options import default


class Embedder(Protocol):
    """A checkpoint's backbone, the one in training, or an exported model."""

    image_size: int
    embedding_size: int

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Raw embeddings [N, embedding_size] of preprocessed float32 images [N, 3, size, size]."""


@dataclass(frozen=True)
class Options:
    mirror: bool
    """Add the embedding of the mirrored image. Wrong where mirroring changes the class."""
    batch_size: int = default("batch_size")
    fars: tuple[float, ...] = ()
    """False-accept rates at which to report TAR; none means those usual for the kind of set."""
    top_k: tuple[int, ...] = tuple(default("top_k"))
    progress: bool = False


@dataclass(frozen=True)
class Result:
    summary: dict[str, float | None]
    roc: Roc | None = None

    def describe(self) -> str:
        return "  ".join(f"{name} {_format(value)}" for name, value in self.summary.items())


class Target(Protocol):
    def evaluate(self, embedder: Embedder, options: Options) -> Result:
        """Every rank must call this; each embeds its share of the images and all get the same result."""


def _format(value: float | None) -> str:
    if value is None:
        return "n/a"
    return str(value) if isinstance(value, int) else f"{value:.5f}"
