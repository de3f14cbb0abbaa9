"""What every kind of validation set is given, and what it gives back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from plsc.data import ImageSource
from plsc.data.landmarks import Landmarks
from plsc.evaluation.evidence import Evidence
from plsc.evaluation.roc import Roc
from plsc.options import default
from plsc.options.values import Size


class Embedder(Protocol):
    """A checkpoint's backbone, the one in training, or an exported model."""

    image_size: Size
    embedding_size: int

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Raw embeddings [N, embedding_size] of preprocessed float32 images [N, 3, height, width]."""


@dataclass(frozen=True)
class Options:
    mirror: bool
    """Add the embedding of the mirrored image. Wrong where mirroring changes the class."""
    batch_size: int = default("batch_size")
    fars: tuple[float, ...] = ()
    """False-accept rates at which to report TAR; none means those usual for the kind of set."""
    top_k: tuple[int, ...] = tuple(default("top_k"))
    progress: bool = False
    landmarks: Landmarks | None = None

    def seen(self, images: ImageSource) -> ImageSource:
        """The images as the model is to get them."""
        return self.landmarks.aligned(images) if self.landmarks else images


@dataclass(frozen=True)
class Result:
    summary: dict[str, float | None]
    roc: Roc | None = None
    evidence: Evidence | None = None
    notes: Sequence[str] = ()

    def shown(self) -> Iterator[tuple[str, str]]:
        """Each figure in words, with its uncertainty if it has one."""
        for name, value in self.summary.items():
            if not name.startswith("std_"):
                spread = self.summary.get(f"std_{name}")
                yield name, _format(value) + ("" if spread is None else f" +- {spread:.4f}")

    def describe(self) -> str:
        return "\n  ".join(["  ".join(map(" ".join, self.shown())), *self.notes])


class Target(Protocol):
    def evaluate(self, embedder: Embedder, options: Options) -> Result:
        """Every rank must call this; each embeds its share of the images and all get the same result."""


def _format(value: float | None) -> str:
    if value is None:
        return "n/a"
    return str(value) if isinstance(value, int) else f"{value:.5f}"
