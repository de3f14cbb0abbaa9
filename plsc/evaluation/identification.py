"""Who is it: how often a probe's own identity is among the k nearest of a gallery."""

import logging

import numpy as np

from plsc.data.dataset import StoredDataset
from plsc.distributed import job
from plsc.errors import UserError
from plsc.evaluation import uncertainty
from plsc.evaluation.embedding import embed_all, gather_rows
from plsc.evaluation.protocol import Embedder, Options, Result
from plsc.evaluation.roc import allowed_accepts, threshold_of, too_few
from plsc.evaluation.searching import nearest_identities, ranks_and_best
from plsc.evaluation.uncertainty import Figures

log = logging.getLogger(__name__)

_USUAL_FARS = (1e-3, 1e-2, 1e-1)
_OF_A_COPY = 0.9999  # Two embeddings of one image have at least this cosine.


class IdentificationTarget:
    """Two labelled sets, matched by class name. A probe of a class that the gallery lacks is a stranger."""

    def __init__(self, gallery: StoredDataset, probe: StoredDataset) -> None:
        self._gallery, self._probe, labels = gallery, probe, probe.labels
        self._answers = probe.class_names.positions_in(gallery.class_names)[labels]
        self._answers[~np.isin(self._answers, gallery.class_ids)] = -1
        if (self._answers < 0).all():
            name = probe.class_names[int(labels[0])]
            raise UserError(
                f"{probe.describe(0)}: its class {name!r} is not in the gallery, nor is any other probe's"
            )

    def evaluate(self, embedder: Embedder, options: Options) -> Result:
        gallery = embed_all(embedder, self._gallery.images, options)
        answers = np.searchsorted(self._gallery.class_ids, self._answers)
        probes = embed_all(embedder, self._probe.images, options)
        share = np.array_split(np.arange(len(probes)), job.world_size())[job.rank()]
        found = gather_rows(
            [ranks_and_best(probes[share], answers[share], gallery, self._gallery.class_ends)]
        )
        kept = self._not_copies(probes, gallery, found[:, 1])
        (ranks, best), known, labels = found[kept].T, self._answers[kept] >= 0, self._probe.labels[kept]
        summary: Figures = {}
        for k in options.top_k:
            summary |= uncertainty.mean_figures(f"rank{k}", ranks[known] <= k, labels[known])
        summary |= {"probes": int(known.sum()), "identities": len(self._gallery.class_ends)}
        if known.all():
            return Result(summary)
        strangers, fars = int((~known).sum()), options.fars or _USUAL_FARS
        summary |= _open_set(best, ranks == 1, known, labels, fars) | {"strangers": strangers}
        use = f"search_threshold is for `plsc search` in a gallery of {len(gallery):,} images"
        return Result(
            summary, notes=[*too_few(fars, strangers, "probes of strangers", bool(options.fars)), use]
        )

    def _not_copies(self, probes: np.ndarray, gallery: np.ndarray, best: np.ndarray) -> np.ndarray:
        """A probe that is also in the gallery would find itself."""
        kept, near, example = np.ones(len(probes), bool), np.flatnonzero(best > _OF_A_COPY), ""
        nearest = nearest_identities(probes[near], gallery, self._gallery.class_ends, 1)
        for probe, ((_, image, _),) in zip(near.tolist(), nearest, strict=True):
            if self._probe.images.read(probe) == self._gallery.images.read(image):
                kept[probe] = False
                example = (
                    f"{self._probe.describe(probe)} is the same image as {self._gallery.describe(image)}"
                )
        problem = f"{np.count_nonzero(~kept):,} of {len(kept):,} probes are also in the gallery ({example})"
        if kept[self._answers >= 0].mean() < 0.5:
            raise UserError(
                f"{problem}. To rank each image against all the others, give one set as val_targets"
            )
        if example and job.rank() == 0:
            log.warning(f"{problem}, and are not scored")
        return kept


def _open_set(
    best: np.ndarray, is_first: np.ndarray, known: np.ndarray, labels: np.ndarray, fars: tuple[float, ...]
) -> Figures:
    """A stranger whose best match is above the threshold is a false alarm. Others must also be first."""
    order = np.argsort(best[~known])
    alarms = best[~known][order]
    # How often each probe is drawn, when the strangers and the known are each resampled by identity.
    groups = [
        np.unique(labels[kind] % uncertainty.GROUPS, return_inverse=True)[1] for kind in (~known, known)
    ]
    of_strangers, of_known = (uncertainty.weights(each.max() + 1) for each in groups)
    figures: Figures = {}
    for far in fars:
        rate_name, threshold_name = f"identification_rate@{far:g}", f"search_threshold@{far:g}"
        if not allowed_accepts(far, len(alarms)):
            figures |= {rate_name: None, threshold_name: None}
            continue
        threshold = threshold_of(alarms, far)
        thresholds = [
            threshold_of(alarms.repeat(each[groups[0][order]].astype(int)), far) for each in of_strangers
        ]
        rates = [
            np.average((is_first & (best > limit))[known], weights=each[groups[1]])
            for limit, each in zip(thresholds, of_known[::-1], strict=True)
        ]
        rate, people = float((is_first & (best > threshold))[known].mean()), len(np.unique(labels[known]))
        figures |= uncertainty.rate_figures(rate_name, rate, float(np.std(rates)), people)
        figures |= {threshold_name: threshold, f"std_{threshold_name}": float(np.std(thresholds))}
    return figures
