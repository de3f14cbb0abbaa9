"""Identification: how often a probe's own identity is among the k nearest in a gallery."""

import logging

import numpy as np

from plsc.data.dataset import StoredDataset
from plsc.distributed import job
from plsc.errors import UserError
from plsc.evaluation import uncertainty
from plsc.evaluation.embedding import embed_all, embed_as_gallery, gather_rows
from plsc.evaluation.failed_searches import Side, failed_searches
from plsc.evaluation.protocol import Embedder, Options, Result
from plsc.evaluation.roc import allowed_accepts, threshold_of, too_few
from plsc.evaluation.searching import image_ranks, nearest_identities, ranks_and_best
from plsc.evaluation.uncertainty import Figures

log = logging.getLogger(__name__)

_USUAL_FARS = (1e-3, 1e-2, 1e-1)
_OF_A_COPY = 0.9999  # Two embeddings of one image have at least this cosine.


class IdentificationTarget:
    """Two labelled sets, matched by class name. A probe of a class that the gallery lacks is a stranger."""

    def __init__(self, gallery: StoredDataset, probe: StoredDataset, are_cameras_real: bool = True) -> None:
        self._are_cameras_real = are_cameras_real
        self._gallery = gallery
        self._probe = probe
        labels = probe.labels
        self._answers = probe.class_names.positions_in(gallery.class_names)[labels]
        self._answers[~np.isin(self._answers, gallery.class_ids)] = -1
        if (self._answers < 0).all():
            name = probe.class_names[int(labels[0])]
            raise UserError(
                f"{probe.describe(0)}: its class {name!r} is not in the gallery, nor is any other probe's"
            )
        if (gallery.cameras is None) != (probe.cameras is None):
            known, other = (gallery, probe) if probe.cameras is None else (probe, gallery)
            raise UserError(
                f"the set of {known.describe(0)} has cameras, and that of {other.describe(0)} has none: give "
                "both a camera column, or give --camera_column none"
            )
        self._matched = self._with_a_match_in_another_camera()

    def _with_a_match_in_another_camera(self) -> np.ndarray:
        own = self._probe.cameras
        theirs = self._gallery.cameras
        if own is None or theirs is None:
            return np.empty(0, np.int64)
        answers = np.searchsorted(self._gallery.class_ids, self._answers)
        starts = np.append(0, self._gallery.class_ends[:-1])
        low = np.minimum.reduceat(theirs, starts)[answers]
        high = np.maximum.reduceat(theirs, starts)[answers]
        matched = np.flatnonzero((self._answers >= 0) & ((low != own) | (high != own)))
        if not len(matched):
            raise UserError(
                f"{self._probe.describe(0)} has no match in another camera, nor has any other probe; to "
                "score without cameras, give --camera_column none"
            )
        return matched

    def evaluate(self, embedder: Embedder, options: Options) -> Result:
        enrolling, own = options.gallery_model or (embedder, options)
        gallery = embed_all(enrolling, self._gallery.images, own)
        answers = np.searchsorted(self._gallery.class_ids, self._answers)
        probes = embed_all(embedder, self._probe.images, options)
        probe_side = Side(self._probe, options.seen(self._probe.images, embedder), probes)
        gallery_side = Side(self._gallery, own.seen(self._gallery.images, enrolling), gallery)
        if self._probe.cameras is not None:
            return self._across_cameras(probe_side, gallery_side, answers, options)
        share = _share(np.arange(len(probes)))

        def searched(rows: np.ndarray) -> np.ndarray:
            own_part = ranks_and_best(rows[share], answers[share], gallery, self._gallery.class_ends)
            return gather_rows([own_part])

        found = searched(probes)
        # Only the gallery's own model gives a copy the same embedding.
        alike = embed_as_gallery(self._probe.images, options, probes)
        found_alike = found if alike is probes else searched(alike)
        kept = self._not_copies(alike, gallery, found_alike[:, 1])
        ranks, best = found[kept].T
        known = self._answers[kept] >= 0
        labels = self._probe.labels[kept]
        summary: Figures = {}
        for k in options.top_k:
            summary |= uncertainty.mean_figures(f"rank{k}", ranks[known] <= k, labels[known])
        precisions = 1 / ranks[known]
        if len(gallery) > len(self._gallery.class_ends):
            share = _share(np.flatnonzero(kept)[known])
            own_part = image_ranks(probes[share], answers[share], gallery, self._gallery.class_ends, None)
            precisions = gather_rows([own_part])[:, 1]
        summary |= uncertainty.mean_figures("map", precisions, labels[known])
        summary |= {"probes": int(known.sum()), "identities": len(self._gallery.class_ends)}
        scored = np.flatnonzero(kept)[known]
        failed = failed_searches(probe_side, gallery_side, scored, answers[scored], ranks[known])
        if known.all():
            return Result(summary, failed_searches=failed)
        strangers = int((~known).sum())
        fars = options.fars or _USUAL_FARS
        summary |= _open_set(best, ranks == 1, known, labels, fars) | {"strangers": strangers}
        use = f"search_threshold is for `plsc search` in a gallery of {len(gallery):,} images"
        return Result(
            summary,
            notes=[*too_few(fars, strangers, "probes of strangers", bool(options.fars)), use],
            failed_searches=failed,
        )

    def _across_cameras(
        self, probe_side: Side, gallery_side: Side, answers: np.ndarray, options: Options
    ) -> Result:
        """Market-1501's protocol. Images are ranked, and a probe needs a match in another camera."""
        own = self._probe.cameras
        theirs = self._gallery.cameras
        ends = self._gallery.class_ends
        assert own is not None and theirs is not None
        probes = probe_side.embeddings
        gallery = gallery_side.embeddings
        scored = self._matched
        share = _share(scored)
        labels = self._probe.labels[scored]
        found = gather_rows([image_ranks(probes[share], answers[share], gallery, ends, (own[share], theirs))])
        summary: Figures = {}
        for k in options.top_k:
            summary |= uncertainty.mean_figures(f"rank{k}", found[:, 0] <= k, labels)
        summary |= uncertainty.mean_figures("map", found[:, 1], labels)
        summary |= {"probes": len(scored), "identities": len(ends)}
        if self._are_cameras_real:
            summary["cameras"] = len(np.union1d(own, theirs))
        skipped = len(probes) - len(scored)
        where = "in another camera" if self._are_cameras_real else "but themselves"
        failed = failed_searches(
            probe_side,
            gallery_side,
            scored,
            answers[scored],
            found[:, 0],
            lambda probe, images: theirs[images] == own[probe],
        )
        notes = [f"{skipped:,} probe(s) have no match {where}"] if skipped else []
        return Result(summary, notes=notes, failed_searches=failed)

    def _not_copies(self, probes: np.ndarray, gallery: np.ndarray, best: np.ndarray) -> np.ndarray:
        """A probe that is also in the gallery would find itself."""
        kept = np.ones(len(probes), bool)
        near = np.flatnonzero(best > _OF_A_COPY)
        example = ""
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


def _share(probes: np.ndarray) -> np.ndarray:
    return np.array_split(probes, job.world_size())[job.rank()]


def _open_set(
    best: np.ndarray, is_first: np.ndarray, known: np.ndarray, labels: np.ndarray, fars: tuple[float, ...]
) -> Figures:
    """A stranger whose best match is above the threshold is a false alarm.

    A known probe is identified if its own class ranks first and is above the threshold.
    """
    order = np.argsort(best[~known])
    alarms = best[~known][order]
    # How often each probe is drawn, when the strangers and the known are each resampled by identity.
    _, stranger_groups = np.unique(labels[~known] % uncertainty.GROUPS, return_inverse=True)
    _, known_groups = np.unique(labels[known] % uncertainty.GROUPS, return_inverse=True)
    of_strangers = uncertainty.weights(stranger_groups.max() + 1)
    of_known = uncertainty.weights(known_groups.max() + 1)
    figures: Figures = {}
    for far in fars:
        rate_name = f"identification_rate@{far:g}"
        threshold_name = f"search_threshold@{far:g}"
        if not allowed_accepts(far, len(alarms)):
            figures |= {rate_name: None, threshold_name: None}
            continue
        threshold = threshold_of(alarms, far)
        thresholds = [
            threshold_of(alarms.repeat(each[stranger_groups[order]].astype(int)), far)
            for each in of_strangers
        ]
        rates = [
            np.average((is_first & (best > limit))[known], weights=each[known_groups])
            for limit, each in zip(thresholds, of_known[::-1], strict=True)
        ]
        rate = float((is_first & (best > threshold))[known].mean())
        people = len(np.unique(labels[known]))
        figures |= uncertainty.rate_figures(rate_name, rate, float(np.std(rates)), people)
        figures |= {threshold_name: threshold, f"std_{threshold_name}": float(np.std(thresholds))}
    return figures
