"""The nearest identities of a gallery, exactly, in memory that does not grow with the queries."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from plsc.evaluation.roc import TIE

_QUERIES_AT_ONCE = 1024
_FEW_QUERIES = 16
_IMAGES_AT_ONCE = 2048
# Float32 picks the candidates and float64 orders them, so a few more are kept for near ties.
_SPARE = 2

Cameras = tuple[np.ndarray, np.ndarray] | None  # those of the probes, and of the gallery


def nearest_identities(
    queries: np.ndarray, gallery: np.ndarray, class_ends: np.ndarray, top_k: int
) -> Iterator[list[tuple[int, int, float]]]:
    """For each query, its best (identity, gallery image, cosine), nearest first. Classes lie together."""
    bounds = np.concatenate([[0], class_ends])
    for first in range(0, len(queries), _QUERIES_AT_ONCE):
        block = queries[first : first + _QUERIES_AT_ONCE]
        candidates = np.sort(_candidates(block, gallery, bounds, top_k + _SPARE))
        ranges = np.stack([candidates, bounds[candidates], bounds[candidates + 1]], axis=2)
        for query, identities in zip(block.astype(float), ranges, strict=True):
            found = []
            for identity, start, end in identities.tolist():
                scores = np.einsum("ij,j->i", gallery[start:end].astype(float), query)
                nearest = int(scores.argmax())
                found.append((identity, start + nearest, scores.item(nearest)))
            yield sorted(found, key=lambda match: -match[2])[:top_k]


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


def _candidates(queries: np.ndarray, gallery: np.ndarray, bounds: np.ndarray, count: int) -> np.ndarray:
    """For each query, the identities with the highest float32 scores, in no order."""
    count = min(count, len(bounds) - 1)
    best = np.full((len(queries), count), -np.inf, np.float32)
    identities = np.zeros((len(queries), count), int)
    # A few queries take longer tiles, whose products are worth sharing among threads.
    stretch = max(_FEW_QUERIES // len(queries), 1)
    for first, end in _tiles(bounds, stretch * _IMAGES_AT_ONCE):
        scores = queries @ gallery[bounds[first] : bounds[end]].T
        # After the first few tiles, hardly any query finds something better.
        active = np.flatnonzero(scores.max(axis=1) > best.min(axis=1))
        if not active.size:
            continue
        scores = scores[active]
        if end - first < scores.shape[1]:
            scores = np.maximum.reduceat(scores, bounds[first:end] - bounds[first], axis=1)
        both = np.concatenate([best[active], scores], axis=1)
        kept = np.argpartition(both, -count, axis=1)[:, -count:]
        earlier = identities[active[:, None], np.minimum(kept, count - 1)]
        best[active] = both[np.arange(len(active))[:, None], kept]
        identities[active] = np.where(kept < count, earlier, kept - count + first)
    return identities
