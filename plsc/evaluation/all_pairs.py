"""A folder of classes as a validation set: every image against every other."""

from dataclasses import dataclass, replace

import numpy as np

from plsc.data import ImageSource
from plsc.data.dataset import StoredDataset
from plsc.errors import UserError
from plsc.evaluation import uncertainty
from plsc.evaluation.details import Curves, Details, Pair
from plsc.evaluation.embedding import embed_all, embed_as_gallery
from plsc.evaluation.failed_searches import Side, failed_searches
from plsc.evaluation.label_check import LEAST_RANK1, doubtful_labels
from plsc.evaluation.pair_sweep import Sweep, count_pairs, sweep
from plsc.evaluation.protocol import Embedder, Options, Result
from plsc.evaluation.roc import DIFFERENT_PAIRS, allowed_accepts, too_few

_USUAL_FARS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


@dataclass(frozen=True)
class AllPairsTarget:
    dataset: StoredDataset

    def __post_init__(self) -> None:
        if 0 in count_pairs(self.dataset.class_ends):
            raise UserError(
                f"{self.dataset.describe(0)}: a folder to score needs two classes or more, "
                "and one of them with two images or more"
            )

    def evaluate(self, embedder: Embedder, options: Options) -> Result:
        embeddings = embed_all(embedder, self.dataset.images, options)
        gallery = embed_as_gallery(self.dataset.images, options, embeddings)
        summary, found = score_all_pairs(
            embeddings, self.dataset.class_ends, options.fars, options.top_k, gallery
        )
        seen = options.seen(self.dataset.images, embedder)
        details = self._details(found, summary, seen)
        if details.threshold and (summary["rank1"] or 0) >= LEAST_RANK1:
            ends = self.dataset.class_ends
            _, cosine = details.threshold
            details = replace(details, doubtful=doubtful_labels(found, embeddings, gallery, ends, cosine))
        scored = np.flatnonzero(found.rows["twins"] > 0)
        failed = failed_searches(
            Side(self.dataset, seen, embeddings),
            Side(self.dataset, seen, gallery),
            scored,
            np.searchsorted(self.dataset.class_ends, scored, "right"),
            found.rows["rank"][scored],
            lambda probe, own: own == probe,
        )
        return Result(summary, details=details, failed_searches=failed)

    def _details(self, found: Sweep, summary: dict[str, float | None], seen: ImageSource) -> Details:
        images = np.arange(len(self.dataset))
        rows = found.rows

        def pairs(kept: np.ndarray, partner: str, worst_first: np.ndarray) -> list[Pair]:
            order = images[kept][np.argsort(worst_first[kept], kind="stable")]
            return Details.first(order, rows[partner][order], rows[f"{partner}_score"][order])

        return Details(
            Curves(found.edges, found.genuine.sum(0) / 2, found.impostor.sum(0) / 2),
            seen,
            Details.working_point(summary),
            pairs(images >= 0, "nearest_other", -rows["nearest_other_score"]),
            pairs(rows["twins"] > 0, "farthest_twin", rows["farthest_twin_score"]),
        )


def score_all_pairs(
    embeddings: np.ndarray,
    class_ends: np.ndarray,
    fars: tuple[float, ...] = (),
    top_k: tuple[int, ...] = (1,),
    gallery: np.ndarray | None = None,
) -> tuple[dict[str, float | None], Sweep]:
    """Score unit embeddings that are in the order of their classes. Call it on every rank."""
    genuine, impostors = count_pairs(class_ends)
    too_few(fars, impostors, DIFFERENT_PAIRS, were_asked_for=True)
    fars = fars or tuple(far for far in _USUAL_FARS if far * impostors >= 1) or _USUAL_FARS[-1:]
    found = sweep(embeddings, class_ends, fars, gallery)
    weights = uncertainty.weights(len(found.genuine))
    summary: dict[str, float | None] = {}
    people = int(np.count_nonzero(np.diff(class_ends, prepend=0) > 1))
    for far, threshold, accepted in zip(fars, found.thresholds, found.accepted, strict=True):
        if not allowed_accepts(far, impostors):
            summary |= {f"tar@{far:g}": None, f"threshold@{far:g}": None}
            continue
        tars, thresholds = uncertainty.at_far(weights, found.edges, found.genuine, found.impostor, far)
        summary |= uncertainty.rate_figures(f"tar@{far:g}", accepted / genuine, float(tars.std()), people)
        summary |= {f"threshold@{far:g}": threshold, f"std_threshold@{far:g}": float(thresholds.std())}
    has_twin = found.rows["twins"] > 0
    identities = np.searchsorted(class_ends, np.arange(len(embeddings)), "right")
    queries = found.rows[has_twin]
    figures = {f"rank{k}": queries["rank"] <= k for k in sorted({1, *top_k})} | {"map": queries["precision"]}
    for name, values in figures.items():
        summary |= uncertainty.mean_figures(name, values, identities[has_twin])
    counts = {
        "pairs": genuine + impostors,
        "same_pairs": genuine,
        "images": len(embeddings),
        "identities": len(class_ends),
    }
    return summary | counts, found
