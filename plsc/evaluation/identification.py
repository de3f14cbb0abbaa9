"""Who is it: how often a probe's own identity is among the k nearest of a gallery."""

from pathlib import Path

import numpy as np

from plsc.data import open_dataset
from plsc.errors import UserError
from plsc.evaluation import resampling
from plsc.evaluation.embedding import Embedded, embed_all, embed_share, gather_rows, unit_rows
from plsc.evaluation.protocol import Embedder, Options, Result
from plsc.evaluation.roc import TIE, threshold_of, too_few, warn_if_too_few

_SCORES_AT_ONCE = 2**24
_USUAL_FARS = (1e-3, 1e-2, 1e-1)


class IdentificationTarget:
    """Two labelled sets, matched by class name. A probe of a class that the gallery lacks is a stranger."""

    def __init__(self, gallery: Path, probe: Path, class_depth: int | None = None) -> None:
        self._gallery, self._probe = (
            open_dataset(path, class_depth=class_depth if path.is_dir() else None)
            for path in (gallery, probe)
        )
        probe_labels = self._probe.labels
        self._answers = self._probe.class_names.positions_in(self._gallery.class_names)[probe_labels]
        if (self._answers < 0).all():
            name = self._probe.class_names[int(probe_labels[0])]
            raise UserError(
                f"{self._probe.describe(0)}: its class {name!r} is not in {gallery}, nor is any other probe's"
            )

    def evaluate(self, embedder: Embedder, options: Options) -> Result:
        gallery = embed_all(embedder, self._gallery.images, options)
        # A data set keeps its images in the order of their classes.
        class_starts = np.append(0, self._gallery.class_ends[:-1])
        answers, found = np.searchsorted(self._gallery.class_ids, self._answers), [np.empty((0, 2))]

        def search(batch: Embedded) -> None:
            found.append(_ranks_and_best(unit_rows(batch.raw), answers[batch.indices], gallery, class_starts))

        embed_share(embedder, self._probe.images, options, search)
        (ranks, best), known = gather_rows(found).T, self._answers >= 0
        rates = {f"rank{k}": float(np.mean(ranks[known] <= k)) for k in options.top_k}
        summary: dict[str, float | None] = {
            **rates,
            "probes": int(known.sum()),
            "identities": len(class_starts),
        }
        if known.all():
            return Result(summary)
        strangers, fars = int((~known).sum()), options.fars or _USUAL_FARS
        warn_if_too_few(options.fars, strangers, "probes of strangers")
        summary |= _open_set(best, ranks == 1, known, self._probe.labels, fars) | {"strangers": strangers}
        notes = [] if options.fars else too_few(fars, strangers, "probes of strangers")
        return Result(
            summary,
            notes=[*notes, f"search_threshold is for `plsc search` in a gallery of {len(gallery):,} images"],
        )


def _open_set(
    best: np.ndarray, is_first: np.ndarray, known: np.ndarray, labels: np.ndarray, fars: tuple[float, ...]
) -> dict[str, float | None]:
    """A stranger whose best match is above the threshold is a false alarm. Others must also be first."""
    order = np.argsort(best[~known])
    alarms = best[~known][order]
    # How often each probe is drawn, when the strangers and the known are each resampled by identity.
    groups = [np.unique(labels[kind] % resampling.GROUPS, return_inverse=True)[1] for kind in (~known, known)]
    of_strangers, of_known = (resampling.weights(each.max() + 1) for each in groups)
    figures: dict[str, float | None] = {}
    for far in fars:
        threshold, thresholds, rates = threshold_of(alarms, far), [], []
        for stranger_weights, known_weights in zip(of_strangers, of_known[::-1], strict=True):
            thresholds.append(
                threshold_of(alarms.repeat(stranger_weights[groups[0][order]].astype(int)), far)
            )
            rates.append(
                np.average((is_first & (best > thresholds[-1]))[known], weights=known_weights[groups[1]])
            )
        for name, value, spread in (
            ("identification_rate", (is_first & (best > threshold))[known].mean(), rates),
            ("search_threshold", threshold, thresholds),
        ):
            figures |= {f"{name}@{far:g}": float(value), f"std_{name}@{far:g}": float(np.std(spread))}
    return figures


def _ranks_and_best(
    probes: np.ndarray, answers: np.ndarray, gallery: np.ndarray, class_starts: np.ndarray
) -> np.ndarray:
    """Each probe's place for its own class, from 1, and its highest cosine.

    A class scores as its nearest image.
    A tie counts against the probe, so a model that gives every image one embedding does not score 100%.
    """
    found, rows = [], max(1, _SCORES_AT_ONCE // len(gallery))
    for start in range(0, len(probes), rows):
        part = probes[start : start + rows].astype(float)
        pieces = [part @ gallery[at : at + 4096].astype(float).T for at in range(0, len(gallery), 4096)]
        scores = np.maximum.reduceat(np.concatenate(pieces, axis=1), class_starts, axis=1)
        own = np.take_along_axis(scores, answers[start : start + rows, None], axis=1)
        found.append(np.stack([np.count_nonzero(scores >= own - TIE, axis=1), scores.max(axis=1)], axis=1))
    return np.concatenate(found)
