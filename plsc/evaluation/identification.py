"""Who is it: how often a probe's own identity is among the k nearest of a gallery."""

from pathlib import Path

import numpy as np

from plsc.data import open_dataset
from plsc.errors import UserError
from plsc.evaluation.embedding import Embedded, embed_all, embed_share, gather_rows, unit_rows
from plsc.evaluation.protocol import Embedder, Options, Result

_SCORES_AT_ONCE = 2**24


class IdentificationTarget:
    """Two labelled sets, matched by class name. Gallery classes with no probe act as distractors."""

    def __init__(self, gallery: Path, probe: Path, class_depth: int | None = None) -> None:
        self._gallery, self._probe = (
            open_dataset(path, class_depth=class_depth if path.is_dir() else None)
            for path in (gallery, probe)
        )
        probe_labels = self._probe.labels
        self._answers = self._probe.class_names.positions_in(self._gallery.class_names)[probe_labels]
        for index in np.flatnonzero(self._answers < 0):
            name = self._probe.class_names[int(probe_labels[index])]
            raise UserError(f"{self._probe.describe(int(index))}: its class {name!r} is not in {gallery}")

    def evaluate(self, embedder: Embedder, options: Options) -> Result:
        gallery = embed_all(embedder, self._gallery.images, options)
        # A data set keeps its images in the order of their classes.
        class_starts = np.searchsorted(self._gallery.labels, np.arange(self._gallery.num_classes))
        found = [np.empty(0, np.int64)]

        def search(batch: Embedded) -> None:
            found.append(ranks_of(unit_rows(batch.raw), self._answers[batch.indices], gallery, class_starts))

        embed_share(embedder, self._probe.images, options, search)
        ranks = gather_rows(found)
        rates = {f"rank{k}": float(np.mean(ranks <= k)) for k in options.top_k}
        return Result({**rates, "probes": len(ranks), "identities": len(class_starts)})


def ranks_of(
    probes: np.ndarray, answers: np.ndarray, gallery: np.ndarray, class_starts: np.ndarray
) -> np.ndarray:
    """Each probe's place, from 1, for its own class, when classes are ordered by their nearest image.

    A tie counts against the probe, so a model that gives every image one embedding does not score 100%.
    """
    ranks, rows = [], max(1, _SCORES_AT_ONCE // len(gallery))
    for start in range(0, len(probes), rows):
        scores = np.maximum.reduceat(probes[start : start + rows] @ gallery.T, class_starts, axis=1)
        own = np.take_along_axis(scores, answers[start : start + rows, None], axis=1)
        ranks.append(np.count_nonzero(scores >= own, axis=1))
    return np.concatenate(ranks)
