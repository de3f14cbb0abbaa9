"""The trade between true and false accepts, over all thresholds."""

import functools
import logging
import math
from fractions import Fraction

import numpy as np

from plsc.distributed import job
from plsc.evaluation.details import Curves

log = logging.getLogger(__name__)

# Float64 cosines this close are equal: they differ by the order of a sum.
TIE = 1e-12
DIFFERENT_PAIRS = "pairs of different identities"


class Roc:
    """A ROC curve, from each pair's score and whether it shows one identity. It holds only the scores."""

    def __init__(self, scores: np.ndarray, same: np.ndarray) -> None:
        self.genuine = scores[same]
        self.impostor = scores[~same]
        self.genuine.sort()
        self.impostor.sort()

    @property
    def defined(self) -> bool:
        return len(self.genuine) > 0 and len(self.impostor) > 0

    def nearest_point(self, far: float) -> tuple[float, float]:
        """FAR and TAR where the curve's FAR is nearest to `far`; of equally near points, the highest."""
        count = len(self.impostor)
        # Tied impostors are accepted together, so the candidates lie either side of one run of ties.
        score = self.impostor[max(count - 1 - int(far * count), 0)]
        fewer = count - int(np.searchsorted(self.impostor, score, "right"))
        more = count - int(np.searchsorted(self.impostor, score, "left"))
        accepted = min(more, fewer, key=lambda candidate: abs(candidate / count - far))
        if accepted == count:
            return 1.0, 1.0
        missed = int(np.searchsorted(self.genuine, self.impostor[count - 1 - accepted], "right"))
        return accepted / count, (len(self.genuine) - missed) / len(self.genuine)

    def summary(self, fars: tuple[float, ...]) -> dict[str, float | None]:
        """`tar@FAR` for each FAR; None where the pairs cannot measure it."""
        measured = [far for far in fars if self.defined and allowed_accepts(far, len(self.impostor))]
        return {f"tar@{far:g}": self.nearest_point(far)[1] if far in measured else None for far in fars}

    def figures(
        self, asked: tuple[float, ...], usual: tuple[float, ...]
    ) -> tuple[dict[str, float | None], list[str]]:
        """The summary with `threshold@FAR`, and a note if a FAR cannot be measured."""
        fars = asked or usual
        count = len(self.impostor)
        thresholds = {
            f"threshold@{far:g}": threshold_of(self.impostor, far) if allowed_accepts(far, count) else None
            for far in fars
        }
        return self.summary(fars) | thresholds, too_few(fars, count, DIFFERENT_PAIRS, bool(asked))

    def curves(self) -> Curves:
        both = [each for each in (self.genuine, self.impostor) if len(each)]
        lowest = min(each[0] for each in both)
        highest = max(each[-1] for each in both)
        count = len(self.impostor)
        tail = self.impostor[-np.geomspace(1, count, 300).astype(int)] if count else []
        edges = np.unique(np.concatenate([np.linspace(lowest, highest, 400), tail]).astype(both[0].dtype))
        genuine = len(self.genuine) - self.genuine.searchsorted(edges)
        impostor = count - self.impostor.searchsorted(edges)
        return Curves(edges, genuine, impostor)


def product_error(size: int) -> float:
    """The most by which a float32 product of unit vectors errs. Its roundings add up like a random walk."""
    return (math.sqrt(size) + 4) * 2.0**-23


def allowed_accepts(far: float, impostors: int) -> int:
    # This uses the decimal that the user wrote, because 0.29 * 100 is 28.999... in binary.
    return math.floor(Fraction(str(far)) * impostors)


def threshold_of(impostors: np.ndarray, far: float) -> float:
    """The lowest cosine above which no more than `far` of these rising scores lie."""
    return float(impostors[-1 - allowed_accepts(far, len(impostors))]) + TIE


def too_few(fars: tuple[float, ...], count: int, what: str, were_asked_for: bool) -> list[str]:
    """A note on the FARs that have no figure. Those that the user asked for also draw a warning."""
    unmeasured = " or ".join(f"{far:g}" for far in fars if count and not allowed_accepts(far, count))
    notes = [f"{count:,} {what} are too few to measure a FAR of {unmeasured}"] if unmeasured else []
    if notes and were_asked_for and job.rank() == 0:
        _warn_once(notes[0])
    return [] if were_asked_for else notes


@functools.cache
def _warn_once(note: str) -> None:
    log.warning(note)
