"""Who is it: how often a probe's own identity is among the k nearest of a gallery."""

from pathlib import Path

import numpy as np

from plsc.data import open_dataset
from plsc.distributed import job
from plsc.errors import UserError
from plsc.evaluation import resampling
from plsc.evaluation.embedding import embed_all, gather_rows
from plsc.evaluation.protocol import Embedder, Options, Result
from plsc.evaluation.roc import threshold_of, too_few, warn_if_too_few
from plsc.evaluation.searching import ranks_and_best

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
        answers = np.searchsorted(self._gallery.class_ids, self._answers)
        probes = embed_all(embedder, self._probe.images, options)
        share = np.array_split(np.arange(len(probes)), job.world_size())[job.rank()]
        found = ranks_and_best(probes[share], answers[share], gallery, self._gallery.class_ends)
        (ranks, best), known = gather_rows([found]).T, self._answers >= 0
        rates = {f"rank{k}": float(np.mean(ranks[known] <= k)) for k in options.top_k}
        summary: dict[str, float | None] = {
            **rates,
            "probes": int(known.sum()),
            "identities": len(self._gallery.class_ends),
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
