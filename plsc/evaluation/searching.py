"""The nearest identities of a gallery, exactly, in memory that does not grow with the queries."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from plsc.evaluation.roc import TIE, product_error

_QUERIES_AT_ONCE = 1024
_FEW_QUERIES = 16
_IMAGES_AT_ONCE = 2048
_PAIRS_AT_ONCE = 1024

Cameras = tuple[np.ndarray, np.ndarray] | None  # those of the probes, and of the gallery


def nearest_identities(
    queries: np.ndarray, gallery: np.ndarray, class_ends: np.ndarray, top_k: int
) -> Iterator[list[tuple[int, int, float]]]:
    """For each query, its best (identity, gallery image, cosine), nearest first. Classes lie together.

    All vectors have length 1. Of equal cosines, the one of the earlier image comes first.
    """
    bounds = np.concatenate([[0], class_ends])
    count = min(top_k, len(class_ends))
    for first in range(0, len(queries), _QUERIES_AT_ONCE):
        images, cosines = _nearest(queries[first : first + _QUERIES_AT_ONCE], gallery, bounds, count)
        identities = class_ends.searchsorted(images, "right")
        for found in zip(identities.tolist(), images.tolist(), cosines.clip(-1, 1).tolist(), strict=True):
            yield list(zip(*found, strict=True))


def ranks_and_best(
    probes: np.ndarray, answers: np.ndarray, gallery: np.ndarray, class_ends: np.ndarray
) -> np.ndarray:
    """Each probe's place for its own class, from 1, and its highest cosine, in float64.

    A class scores as its nearest image. A tie counts against the probe, so a model that gives every image one
    embedding does not score 100%.
    """
    bounds = np.append(0, class_ends)
    probes = probes.astype(float)
    own = [
        (gallery[bounds[k] : bounds[k + 1]] @ probe).max() for probe, k in zip(probes, answers, strict=True)
    ]
    least = np.array(own) - TIE
    ranks = np.zeros(len(probes))
    best = np.full(len(probes), -np.inf)
    for first, end in _tiles(bounds, _IMAGES_AT_ONCE):
        tile = gallery[bounds[first] : bounds[end]].astype(float)
        for start in range(0, len(probes), _QUERIES_AT_ONCE):
            block = slice(start, start + _QUERIES_AT_ONCE)
            scores = probes[block] @ tile.T
            highest = scores.max(axis=1)
            best[block] = np.maximum(best[block], highest)
            rows = np.flatnonzero(highest >= least[block])
            of_classes = np.maximum.reduceat(scores[rows], bounds[first:end] - bounds[first], axis=1)
            ranks[start + rows] += np.count_nonzero(of_classes >= least[start + rows, None], axis=1)
    return np.stack([ranks, best], axis=1)


def image_ranks(
    probes: np.ndarray, answers: np.ndarray, gallery: np.ndarray, class_ends: np.ndarray, cameras: Cameras
) -> np.ndarray:
    """For each probe, the place of its first match among the gallery's images, and its average precision.

    With `cameras`, a probe's own class in its own camera is left out. It must have another match.
    A tie counts against the probe.
    """
    bounds = np.append(0, class_ends)
    found = [np.empty((0, 2))]
    classes = np.repeat(np.arange(len(class_ends)), np.diff(bounds))
    for start in range(0, len(probes), _QUERIES_AT_ONCE):
        block = probes[start : start + _QUERIES_AT_ONCE].astype(float)
        own = []
        for row, (probe, answer) in enumerate(zip(block, answers[start:], strict=False)):
            images = np.arange(bounds[answer], bounds[answer + 1])
            if cameras:
                of_probes, of_gallery = cameras
                images = images[of_gallery[images] != of_probes[start + row]]
            own.append(np.sort(gallery[images] @ probe) - TIE)
        rows = np.repeat(np.arange(len(own)), list(map(len, own)))
        ends = np.cumsum(list(map(len, own)))
        # Complex numbers sort by their real part first, so one search serves all the probes.
        keys = rows + 1j * np.concatenate(own)
        lowest = np.array([each[0] for each in own])
        passed = np.zeros(len(keys) + 1, np.int64)  # the images that beat this match, but not the next better
        for first in range(0, len(gallery), _IMAGES_AT_ONCE):
            scores = block @ gallery[first : first + _IMAGES_AT_ONCE].astype(float).T
            which, where = np.nonzero(scores >= lowest[:, None])
            is_other = classes[first + where] != answers[start + which]
            which = which[is_other]
            where = where[is_other]
            places = np.searchsorted(keys, which + 1j * scores[which, where], "right") - 1
            passed += np.bincount(places, minlength=len(passed))
        from_here_on = np.cumsum(passed[::-1])[::-1]
        ahead = from_here_on[:-1] - from_here_on[ends[rows]]
        matches = ends[rows] - np.arange(len(keys))
        precision = np.bincount(rows, matches / (matches + ahead)) / np.bincount(rows)
        found.append(np.stack([1 + ahead[ends - 1], precision], axis=1))
    return np.concatenate(found)


def _tiles(bounds: np.ndarray, images: int) -> Iterator[tuple[int, int]]:
    """Runs of whole identities with about so many images each."""
    starts = bounds.searchsorted(np.arange(0, bounds[-1], images)).tolist()
    return pairwise(dict.fromkeys([*starts, len(bounds) - 1]))


def _nearest(
    queries: np.ndarray, gallery: np.ndarray, bounds: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The nearest images of each query's `count` nearest identities, and their cosines.

    Float32 finds every image that could be one of them, and float64 decides.
    """
    best = np.full((len(queries), count), -np.inf)
    images = np.zeros((len(queries), count), int)
    margin = 2 * product_error(gallery.shape[1])
    # A few queries take longer tiles, whose products are worth sharing among threads.
    stretch = max(_FEW_QUERIES // len(queries), 1)
    for first, end in _tiles(bounds, stretch * _IMAGES_AT_ONCE):
        scores = queries @ gallery[bounds[first] : bounds[end]].T
        # After the first few tiles, hardly any query finds something better.
        active = np.flatnonzero(scores.max(axis=1) >= best[:, -1] - margin)
        if not active.size:
            continue
        own_bounds = bounds[first : end + 1] - bounds[first]
        which, columns = _contenders(scores[active], own_bounds, best[active], margin)
        found = bounds[first] + columns
        cosines = _cosines(queries, active[which], gallery, found)

        # Keep each identity's nearest image. The sorts are stable, so the earlier of equal images stays
        # first.
        groups = which * len(own_bounds) + own_bounds.searchsorted(columns, "right")
        order = np.lexsort((-cosines, groups))
        kept = order[np.diff(groups, prepend=-1) > 0]

        owners = np.concatenate([np.arange(len(active)).repeat(count), which[kept]])
        found = np.concatenate([images[active].ravel(), found[kept]])
        cosines = np.concatenate([best[active].ravel(), cosines[kept]])
        order = np.lexsort((-cosines, owners))
        starts = owners[order].searchsorted(np.arange(len(active)))
        top = order[starts[:, None] + np.arange(count)]
        images[active] = found[top]
        best[active] = cosines[top]
    return images, best


def _contenders(
    scores: np.ndarray, bounds: np.ndarray, best: np.ndarray, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the scores that may be their identity's highest, and enter the row's `best`."""
    count = best.shape[1]
    highest = np.maximum.reduceat(scores, bounds[:-1], axis=1)
    least = best[:, -1:].astype(np.float32)
    if highest.shape[1] > count:
        least = np.maximum(least, np.partition(highest, -count)[:, -count, None])
    limits = (np.maximum(highest, least) - margin).repeat(bounds[1:] - bounds[:-1], axis=1)
    return np.divmod(np.flatnonzero(scores >= limits), scores.shape[1])


def _cosines(queries: np.ndarray, which: np.ndarray, gallery: np.ndarray, images: np.ndarray) -> np.ndarray:
    cosines = np.empty(len(images))
    for start in range(0, len(images), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        cosines[part] = (queries[which[part]].astype(float) * gallery[images[part]]).sum(axis=1)
    return cosines
