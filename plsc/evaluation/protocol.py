"""What every kind of validation set is given, and what it gives back."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from plsc.data import ImageSource
from plsc.data.landmarks import Landmarks
from plsc.errors import UserError
from plsc.evaluation.details import Details
from plsc.evaluation.failed_searches import FailedSearches
from plsc.evaluation.roc import Roc
from plsc.preprocessing import ArrayKind, Resizing
from plsc.settings import default
from plsc.settings.values import Size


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
    resizing: Resizing = Resizing()
    array: ArrayKind | None = None
    """What the model takes, if not images."""
    gallery_model: "tuple[Embedder, Options] | None" = None
    """Another model, which embeds the gallery or each pair's first image."""

    def seen(self, images: ImageSource, embedder: Embedder) -> ImageSource:
        """The images as the model is to get them."""
        if images.array != self.array:
            wanted, found = (f"arrays of {each}" if each else "images" for each in (self.array, images.array))
            raise UserError(f"the model takes {wanted}, and not {found}")
        return self.landmarks.aligned(images, embedder.image_size) if self.landmarks else images


@dataclass(frozen=True)
class Result:
    summary: dict[str, float | None]
    roc: Roc | None = None
    details: Details | None = None
    notes: Sequence[str] = ()
    failed_searches: FailedSearches | None = None

    def shown(self) -> Iterator[tuple[str, str, str]]:
        """Each figure's name, its value, and its 95% interval if it has one.

        A value is shown with as many digits as its interval supports.
        """
        for name, value in self.summary.items():
            if name.startswith(("std_", "low_", "high_")):
                continue
            low = self.summary.get(f"low_{name}")
            high = self.summary.get(f"high_{name}")
            if value is None:
                yield name, "n/a", ""
            elif isinstance(value, int):
                yield name, str(value), ""
            elif low is not None and high is not None:
                digits = max(2, math.ceil(0.7 - math.log10(high - low)))
                yield name, f"{value:.{digits}f}", f"{low:.{digits}f} to {high:.{digits}f}"
            elif "threshold" in name:  # Rounded up, so that the printed one keeps to its FAR.
                yield name, f"{math.ceil(value * 1e4) / 1e4:.4f}", ""
            else:
                yield name, f"{value:.3g}" if name == "xnorm" else f"{value:.2g}", ""

    def describe(self) -> str:
        """A table, on lines of its own."""
        rows = list(self.shown())
        width = 2 + max(len(name) for name, *_ in rows)
        lines = []
        for name, value, reach in rows:
            interval = f" 95% interval {reach}" if reach else ""
            lines.append(f"{name:>{width}} {value:<8}{interval}".rstrip())
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


class Target(Protocol):
    def evaluate(self, embedder: Embedder, options: Options) -> Result:
        """Every rank must call this; each embeds its share of the images and all get the same result."""
