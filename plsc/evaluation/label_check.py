"""The images of a scored folder whose labels are worth checking.

An image that a model gets wrong is usually the model's fault. So an image is listed only if the model is good
on this set, and matches the image with most of another class and with none of its own.
"""

import numpy as np

from plsc.evaluation.details import SHOWN_PAIRS, Pair
from plsc.evaluation.pair_sweep import Sweep

LEAST_RANK1 = 0.8


def doubtful_labels(
    found: Sweep, embeddings: np.ndarray, gallery: np.ndarray, class_ends: np.ndarray, threshold: float
) -> list[Pair]:
    """Each such image with its nearest in the other class, the clearest case first."""
    rows = found.rows
    listed: list[Pair] = []
    own = rows["nearest_twin_score"]
    other = rows["nearest_other_score"]
    (candidates,) = np.nonzero((rows["twins"] > 0) & (own <= threshold) & (other > threshold))
    for image in candidates[np.argsort((own - other)[candidates], kind="stable")].tolist():
        nearest = int(rows["nearest_other"][image])
        its_class = np.searchsorted(class_ends, nearest, "right")
        start = class_ends[its_class - 1] if its_class else 0
        members = gallery[start : class_ends[its_class]]
        if np.count_nonzero(members @ embeddings[image] > threshold) > max(len(members) / 2, 1):
            listed.append((image, nearest, float(other[image])))
        if len(listed) == SHOWN_PAIRS:
            break
    return listed
