"""All pairs of unit vectors whose cosine is above a threshold.

A large set is not compared in full. Each vector joins the cells of the few directions that it is nearest to,
among some thousands, and is compared within those cells. Near vectors are very likely to share one.
"""

from collections.abc import Iterator

import numpy as np

from plsc.errors import UserError
from plsc.evaluation.embedding import unit_rows
from plsc.progress import progress

EXACT_UP_TO = 100_000
MOST_PAIRS = 1_000_000
_CELLS = 8192
_CELLS_A_VECTOR = 24
_ROWS_AT_ONCE = 512
_COLUMNS_AT_ONCE = 4096


def near_pairs(
    vectors: np.ndarray, threshold: float, exact_up_to: int = EXACT_UP_TO
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of two rising indices, and their cosines, nearest first. A zero vector is near nothing."""
    live = np.flatnonzero(vectors.any(axis=1))
    groups = [live] if len(live) <= exact_up_to else _cells(vectors, live)
    found: dict[int, float] = {}
    for members in progress(groups, "Comparing", "groups"):
        for first, second, cosines in _within(vectors[members], threshold):
            keys = members[first] * len(vectors) + members[second]
            found.update(zip(keys.tolist(), cosines.tolist(), strict=True))
            if len(found) > MOST_PAIRS:
                raise UserError(
                    f"more than {MOST_PAIRS:,} pairs are above {threshold:g}: raise the threshold"
                )
    keys = np.fromiter(found, np.int64)
    cosines = np.fromiter(found.values(), float)
    order = np.lexsort((keys, -cosines))
    return np.stack(np.divmod(keys[order], len(vectors)), axis=1), cosines[order]


def _within(vectors: np.ndarray, threshold: float) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    for top in range(0, len(vectors), _ROWS_AT_ONCE):
        for left in range(top, len(vectors), _COLUMNS_AT_ONCE):
            scores = vectors[top : top + _ROWS_AT_ONCE] @ vectors[left : left + _COLUMNS_AT_ONCE].T
            places = np.flatnonzero(scores > threshold)
            rows, columns = np.divmod(places, scores.shape[1])
            is_once = top + rows < left + columns
            yield top + rows[is_once], left + columns[is_once], scores.ravel()[places[is_once]]


def _cells(vectors: np.ndarray, live: np.ndarray) -> list[np.ndarray]:
    """Each cell's members, in rising order. The directions are some of the vectors, minus their mean."""
    sample = vectors[np.random.default_rng(0).choice(live, min(_CELLS, len(live) // 8), replace=False)]
    mean = sample.mean(axis=0)
    directions = unit_rows(sample - mean)
    nearest = np.empty((len(live), _CELLS_A_VECTOR), np.int16)
    for top in progress(range(0, len(live), _ROWS_AT_ONCE), "Indexing", "blocks"):
        scores = (mean - vectors[live[top : top + _ROWS_AT_ONCE]]) @ directions.T
        nearest[top : top + _ROWS_AT_ONCE] = scores.argpartition(_CELLS_A_VECTOR)[:, :_CELLS_A_VECTOR]
    order = np.argsort(nearest.ravel(), kind="stable")
    order //= _CELLS_A_VECTOR
    return np.split(live[order], np.cumsum(np.bincount(nearest.ravel()))[:-1])
