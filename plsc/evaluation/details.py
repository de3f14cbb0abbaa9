"""What lies behind a result's figures, for plots and the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from plsc.data import ImageSource

SHOWN_PAIRS = 12
_USUAL_FAR = 1e-3

Pair = tuple[int, int, float]  # two images and their cosine


@dataclass(frozen=True)
class Curves:
    """How many pairs of each kind score at least each of the rising `edges`. The first counts all."""

    edges: np.ndarray
    genuine: np.ndarray
    impostor: np.ndarray


@dataclass(frozen=True)
class Details:
    curves: Curves
    images: ImageSource | None = None
    threshold: tuple[float, float] | None = None  # a FAR, and its cosine
    # The worst pairs come first, whether or not the threshold gets them wrong.
    nearest_impostors: Sequence[Pair] = ()
    farthest_twins: Sequence[Pair] = ()
    doubtful: Sequence[Pair] | None = None  # from label_check.py, if the model is good enough to judge

    @staticmethod
    def working_point(summary: Mapping[str, float | None]) -> tuple[float, float] | None:
        """Of the reported thresholds, the one whose FAR is nearest to the usual."""
        points = [
            (float(key.removeprefix("threshold@")), value)
            for key, value in summary.items()
            if key.startswith("threshold@") and value is not None
        ]
        return min(points, key=lambda point: abs(np.log(point[0] / _USUAL_FAR)), default=None)

    @staticmethod
    def first(left: np.ndarray, right: np.ndarray, scores: np.ndarray) -> list[Pair]:
        """The first few pairs. Two images count as one pair in either order."""
        pairs: dict[object, Pair] = {}
        enough = slice(2 * SHOWN_PAIRS)
        candidates = zip(left[enough].tolist(), right[enough].tolist(), scores[enough].tolist(), strict=True)
        for a, b, score in candidates:
            pairs.setdefault(frozenset((a, b)), (a, b, score))
        return list(pairs.values())[:SHOWN_PAIRS]
