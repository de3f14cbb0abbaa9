"""The threshold at a FAR, which is one of billions of scores, found in one pass over them.

A small random sample tells where it must lie, and the pass keeps only the scores near there.
"""

import math
from collections.abc import Callable

import numpy as np

from plsc.distributed import job
from plsc.errors import UserError
from plsc.evaluation.roc import TIE, allowed_accepts

ALL_KEPT_BELOW = 1 << 21  # With fewer impostor pairs than this, the sample is not needed.
PAIR = np.dtype([("first", np.uint32), ("second", np.uint32), ("score", np.float32)])


class Band:
    """The float32 scores from `low` to `high`, each within `error` of the truth. `sample` is rising."""

    def __init__(
        self, far: float, impostors: int, sample: np.ndarray, deviations: float, error: float
    ) -> None:
        self._place = allowed_accepts(far, impostors)
        self._error = error
        expected = far * len(sample)
        spread = deviations * (math.sqrt(expected) + 2) if impostors > ALL_KEPT_BELOW else 2.0 * len(sample)
        low = len(sample) - 1 - int(expected + spread)
        high = len(sample) - int(expected - spread)
        self.low = float(sample[low]) - 4 * error if low >= 0 else -2.0
        self.high = float(sample[high]) + 4 * error if high < len(sample) else 2.0
        self.above = 0
        self._kept = [np.empty(0, PAIR)]
        self._room = int(8 * spread / len(sample) * impostors) + 8 * ALL_KEPT_BELOW

    def keep_from(self, pairs: np.ndarray) -> None:
        """`pairs` must include all that lie in the band. The caller counts those `above` it."""
        inside = pairs[(pairs["score"] >= self.low) & (pairs["score"] <= self.high)]
        self._room -= len(inside)
        if self._room >= 0:
            self._kept.append(inside)

    def threshold(self, exactly: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> float | None:
        """Just above the highest impostor that must be rejected, or None if the band has missed it."""
        above, room = zip(*job.all_gather_json([self.above, self._room]), strict=True)
        if min(room) < 0:
            raise UserError("millions of pairs have the same score: the embeddings have collapsed")
        kept = np.concatenate(self._kept)
        self._kept = []
        if job.world_size() > 1:
            kept = np.concatenate(job.all_gather_array(kept))
        place = self._place - sum(above)
        if not 0 <= place < len(kept):
            return None
        rough = float(np.partition(kept["score"], -1 - place)[-1 - place])
        low = rough - 2 * self._error
        high = rough + 2 * self._error
        if low < self.low or high > self.high:
            return None
        near = kept[(kept["score"] >= low) & (kept["score"] <= high)]
        place -= int(np.count_nonzero(kept["score"] > high))
        return float(np.sort(exactly(near["first"], near["second"]))[-1 - place]) + TIE
