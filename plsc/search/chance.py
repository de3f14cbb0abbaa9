"""The cosine above which two classes are nearer than chance explains, taken from the set itself.

A class's first two neighbours may be its duplicates. The later ones show how near strangers come. In
artanh(cosine), their number falls off about exponentially, so the gaps between them give the rate. That
predicts how many pairs of strangers lie above any cosine. The threshold is the lowest at which they are a
small share of the pairs found, as in the procedure of Benjamini and Hochberg.
"""

import math

import numpy as np

from plsc.errors import UserError
from plsc.search.near_pairs import near_pairs

_FIRST_STRANGER = 3
_NEIGHBOURS = 10
_FALSE_SHARE = 0.25  # The prediction errs on the high side, so the real share is smaller.
_LEAST_CLASSES = 6
_SAMPLED_CLASSES = 2000
_MOST_PAIRS = 100_000
_ROWS_AT_ONCE = 32


def pairs_beyond_chance(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """What `near_pairs` gives at the threshold that suits these unit vectors, and that threshold."""
    live = np.flatnonzero(vectors.any(axis=1))
    if len(live) < _LEAST_CLASSES:
        raise UserError(f"{len(live)} classes are too few to take a threshold from: give --threshold")
    thresholds = _thresholds(_neighbours(vectors, live), len(live))
    pairs, cosines = near_pairs(vectors, _rounded_down(thresholds[-1]))
    compared = min(len(cosines), len(thresholds))
    passing = np.flatnonzero(cosines[:compared] > thresholds[:compared])
    threshold = _rounded_down(thresholds[passing.max(initial=0)])
    is_listed = cosines > threshold
    return pairs[is_listed], cosines[is_listed], threshold


def _neighbours(vectors: np.ndarray, live: np.ndarray) -> np.ndarray:
    """For a sample of the classes, artanh of the cosines of their nearest others, in falling order."""
    sample = np.random.default_rng(0).permutation(live)[:_SAMPLED_CLASSES]
    count = min(_NEIGHBOURS, len(live) - 1)
    nearest = []
    for first in range(0, len(sample), _ROWS_AT_ONCE):
        scores = (vectors[sample[first : first + _ROWS_AT_ONCE]] @ vectors.T)[:, live]
        scores.partition(-count - 1, axis=1)
        nearest.append(np.sort(scores[:, -count - 1 :])[:, -2::-1])  # The last is the class itself.
    return np.arctanh(np.concatenate(nearest, dtype=float).clip(-1 + 1e-7, 1 - 1e-7))


def _thresholds(neighbours: np.ndarray, classes: int) -> np.ndarray:
    """For a list of 1, 2, 3... pairs, the cosine above which strangers would make up their allowed share."""
    strangers = neighbours[:, _FIRST_STRANGER - 1 :]
    # The gap after the k-th neighbour is exponential, with a mean of scale / k.
    gaps = -np.diff(strangers) * np.arange(_FIRST_STRANGER, neighbours.shape[1])
    scale = np.median(gaps) / math.log(2)
    if scale < 1e-6:
        raise UserError("most classes have the same embedding as many others: give --threshold")
    # The cap keeps a few identities with many duplicates from raising the threshold for all.
    cap = np.quantile(strangers[:, 0], 0.9)
    densities = np.exp(np.minimum(strangers[:, 0] - cap, 0) / scale)
    pairs_above_cap = _FIRST_STRANGER * densities.mean() * classes / 2
    allowed = _FALSE_SHARE * np.arange(1, min(classes, _MOST_PAIRS) + 1)
    return np.tanh(cap + scale * np.log(pairs_above_cap / allowed))


def _rounded_down(cosine: float) -> float:
    """To three digits of its distance from 1, so that it can be typed."""
    digits = 2 - math.floor(math.log10(max(1 - cosine, 1e-6)))
    return math.floor(cosine * 10**digits) / 10**digits
