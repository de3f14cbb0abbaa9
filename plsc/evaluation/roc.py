"""The trade between true and false accepts, over all thresholds."""

import functools
import logging

import numpy as np

from plsc.distributed import job

log = logging.getLogger(__name__)


class Roc:
    """From the similarity of each pair and whether it shows one identity. Holds the scores and no more."""

    def __init__(self, scores: np.ndarray, same: np.ndarray) -> None:
        self.genuine, self.impostor = scores[same], scores[~same]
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
        """`tar@FAR` for each FAR; None where the pairs are all of one kind."""
        if unmeasured := tuple(far for far in fars if 0 < far * len(self.impostor) < 1):
            _warn_once(unmeasured, len(self.impostor))
        return {f"tar@{far:g}": self.nearest_point(far)[1] if self.defined else None for far in fars}


@functools.cache
def _warn_once(fars: tuple[float, ...], impostors: int) -> None:
    if job.rank() == 0:
        log.warning(
            "%s pairs of different identities are too few for a FAR of %s: below %.2g, TAR is only "
            "that at no false accept",
            *(f"{impostors:,}", " or ".join(f"{far:g}" for far in fars), 1 / impostors),
        )
