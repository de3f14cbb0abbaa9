"""The probes whose first match is of another identity, with what each of them found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plsc.data import ImageSource
from plsc.data.dataset import StoredDataset

SHOWN_SEARCHES = 12
SHOWN_MATCHES = 5


class Side(NamedTuple):
    """The probes, or the gallery."""

    dataset: StoredDataset
    seen: ImageSource  # the images as the model got them
    embeddings: np.ndarray

    def name(self, image: int) -> str:
        return self.dataset.class_names[int(self.dataset.labels_of(np.array([image]))[0])]


class Found(NamedTuple):
    image: int
    name: str
    place: int  # among the gallery's images, from 1
    cosine: float
    is_right: bool


class Search(NamedTuple):
    probe: int
    name: str
    found: Sequence[Found]  # the first matches, and then the first right one if it is not among them


@dataclass(frozen=True)
class FailedSearches:
    failed: int
    searched: int
    worst: Sequence[Search]
    probe_images: ImageSource
    gallery_images: ImageSource


def failed_searches(
    probes: Side,
    gallery: Side,
    scored: np.ndarray,
    answers: np.ndarray,
    ranks: np.ndarray,
    left_out: Callable[[int, np.ndarray], np.ndarray] | None = None,
) -> FailedSearches:
    """The worst search of each of a few identities.

    For each of the probes `scored`, `answers` has the place of its class in the gallery, and `ranks` that of
    its first right match. `left_out` tells which images of its own class a probe may not match.
    """
    failed = np.flatnonzero(ranks > 1)
    failed = failed[np.argsort(-ranks[failed], kind="stable")]
    first_of_each_class = np.sort(np.unique(answers[failed], return_index=True)[1])
    bounds = np.append(0, gallery.dataset.class_ends)
    worst = []
    for row in failed[first_of_each_class[:SHOWN_SEARCHES]].tolist():
        probe = int(scored[row])
        cosines = gallery.embeddings @ probes.embeddings[probe]
        own = np.arange(bounds[answers[row]], bounds[answers[row] + 1])
        if left_out:
            cosines[own[left_out(probe, own)]] = -np.inf
        worst.append(Search(probe, probes.name(probe), _found(gallery, cosines, own)))
    return FailedSearches(len(failed), len(scored), worst, probes.seen, gallery.seen)


def _found(gallery: Side, cosines: np.ndarray, own: np.ndarray) -> list[Found]:
    is_right = np.zeros(len(cosines), bool)
    is_right[own] = True
    ahead = np.flatnonzero(cosines >= cosines[own].max())
    wanted = max(len(ahead), SHOWN_MATCHES)
    count = min(wanted, int(np.isfinite(cosines).sum()))
    near = np.flatnonzero(cosines >= np.partition(cosines, -count)[-count])
    order = near[np.lexsort((is_right[near], -cosines[near]))].tolist()  # A tie counts against the probe.
    first_right = int(is_right[order].argmax())
    places = sorted({*range(min(SHOWN_MATCHES, len(order))), first_right})
    found = []
    for place in places:
        image = order[place]
        found.append(
            Found(image, gallery.name(image), place + 1, float(cosines[image]), bool(is_right[image]))
        )
    return found
