"""Same identity or not: the ten-fold protocol of LFW, as InsightFace computes it."""

from dataclasses import dataclass

import numpy as np

from plsc.data import PairSet
from plsc.evaluation import uncertainty
from plsc.evaluation.details import Details
from plsc.evaluation.embedding import embed_as_gallery, embed_with_norms
from plsc.evaluation.protocol import Embedder, Options, Result
from plsc.evaluation.roc import Roc

THRESHOLDS = np.arange(0, 4, 0.01)
_USUAL_FARS = (1e-3, 1e-2, 1e-1)
_PAIRS_AT_ONCE = 4096


@dataclass(frozen=True)
class PairTarget:
    pair_set: PairSet

    def evaluate(self, embedder: Embedder, options: Options) -> Result:
        pairs = self.pair_set.pairs
        same = self.pair_set.same
        embeddings, norms = embed_with_norms(embedder, self.pair_set.images, options)
        enrolled = embed_as_gallery(self.pair_set.images, options, embeddings)
        distances = []
        cosines = []
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            part = pairs[start : start + _PAIRS_AT_ONCE]
            first = enrolled[part[:, 0]].astype(np.float64)
            second = embeddings[part[:, 1]].astype(np.float64)
            distances.append(np.square(first - second).sum(axis=1))
            cosines.append((first * second).sum(axis=1))
        accuracies, thresholds = cross_validate(np.concatenate(distances), same, self.pair_set.folds)
        scores = np.concatenate(cosines)
        roc = Roc(scores, same)
        rates, notes = roc.figures(options.fars, _USUAL_FARS)
        accuracy = float(accuracies.mean())
        spread = float(np.sqrt(accuracy * (1 - accuracy) / len(pairs)))
        summary = {
            **uncertainty.rate_figures("accuracy", accuracy, spread, len(pairs)),
            "std": float(accuracies.std()),
            "cosine_threshold": float(1 - thresholds.mean() / 2),
            "xnorm": float(norms[pairs].mean()),
            **rates,
            "pairs": len(pairs),
        }
        order = np.argsort(scores, kind="stable")
        impostors = order[~same[order]][::-1]
        twins = order[same[order]]
        nearest_impostors = Details.first(pairs[impostors, 0], pairs[impostors, 1], scores[impostors])
        farthest_twins = Details.first(pairs[twins, 0], pairs[twins, 1], scores[twins])
        images = options.seen(self.pair_set.images, embedder)
        details = Details(
            roc.curves(), images, Details.working_point(rates), nearest_impostors, farthest_twins
        )
        return Result(summary, roc, details, notes)


def cross_validate(distances: np.ndarray, same: np.ndarray, folds: int = 10) -> tuple[np.ndarray, np.ndarray]:
    """Each fold's accuracy at the threshold that is best on the other folds, and that threshold."""
    parts = np.array_split(np.arange(len(same)), min(folds, len(same)))
    right = np.array([_right_answers(distances[part], same[part]) for part in parts])
    best = (right.sum(axis=0) - right).argmax(axis=1)
    return right[np.arange(len(parts)), best] / [len(part) for part in parts], THRESHOLDS[best]


def _right_answers(distances: np.ndarray, same: np.ndarray) -> np.ndarray:
    """For each threshold, how many pairs are judged rightly if "same" means strictly below it."""
    true_accepts = np.searchsorted(np.sort(distances[same]), THRESHOLDS, "left")
    false_accepts = np.searchsorted(np.sort(distances[~same]), THRESHOLDS, "left")
    return true_accepts + np.count_nonzero(~same) - false_accepts
