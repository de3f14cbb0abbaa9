"""One pass over the cosines of all pairs, a block of rows at a time, that gives what float64 would give.

The products are float32. Wherever their rounding could decide an outcome, that pair is worked out again in
float64. A twin is another image of the same class.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from plsc.distributed import job
from plsc.evaluation import thresholds
from plsc.evaluation.roc import TIE, product_error
from plsc.evaluation.thresholds import PAIR, Band
from plsc.evaluation.uncertainty import GROUPS

SCORES_AT_ONCE = 1 << 25
_SAMPLED_SHARE = 1e-3
_LEAST_SAMPLE = 200_000
_DEVIATIONS = 6
_MOST_THREADS = 4
_PAIRS_AT_ONCE = 512
_COLUMNS_AT_ONCE = 4096
_TWIN_ROWS_AT_ONCE = 128
# Above this FAR, too many pairs lie above the threshold to be picked out.
_COMMON = 0.02

# What is found for each image.
ROW = np.dtype(
    [
        ("twins", np.int64),
        ("rank", np.int64),
        ("nearest_other", np.int64),
        ("farthest_twin", np.int64),
        ("nearest_other_score", float),
        ("nearest_twin_score", float),
        ("farthest_twin_score", float),
        ("precision", float),
    ]
)


@dataclass(frozen=True)
class Sweep:
    thresholds: list[float]  # for each FAR
    accepted: list[int]  # the genuine pairs above each
    rows: np.ndarray
    edges: np.ndarray  # rising scores
    # [groups of classes, edges]: a group's pairs from that score up. Each pair counts for both of its images.
    # In a large set, the impostors' counts at low scores are estimates.
    genuine: np.ndarray
    impostor: np.ndarray


def count_pairs(class_ends: np.ndarray) -> tuple[int, int]:
    """The number of genuine pairs, and the number of impostor pairs."""
    sizes = np.diff(class_ends, prepend=0)
    images = int(class_ends[-1])
    genuine = int((sizes * (sizes - 1) // 2).sum())
    return genuine, images * (images - 1) // 2 - genuine


def sweep(
    embeddings: np.ndarray, class_ends: np.ndarray, fars: Sequence[float], gallery: np.ndarray | None = None
) -> Sweep:
    """Each rank takes its share of the blocks, and all get the same result.

    `gallery` has the columns' embeddings, if another model makes those. A genuine pair then counts both ways.
    """
    deviations = _DEVIATIONS
    gallery = embeddings if gallery is None else gallery
    while True:
        found = _Sweeper(embeddings, gallery, class_ends, fars, deviations).run()
        if found is not None:
            return found
        deviations *= 4  # The sample was misleading, which almost never happens.


class _Sweeper:
    def __init__(
        self,
        embeddings: np.ndarray,
        gallery: np.ndarray,
        class_ends: np.ndarray,
        fars: Sequence[float],
        deviations: float,
    ):
        self._gallery = np.ascontiguousarray(gallery, np.float32)
        self._embeddings = np.ascontiguousarray(embeddings, np.float32)
        sizes = np.diff(class_ends, prepend=0)
        self._starts = np.repeat(class_ends - sizes, sizes)
        self._ends = np.repeat(class_ends, sizes)
        self._groups = np.repeat(np.arange(len(sizes)) % GROUPS, sizes)
        rows_that_fit = max(SCORES_AT_ONCE // len(embeddings), 1)
        self._height = min(rows_that_fit, len(embeddings))
        self._error = product_error(embeddings.shape[1])
        self._stride = -(-len(embeddings) // _COLUMNS_AT_ONCE)
        impostors = count_pairs(class_ends)[1]
        is_large = impostors > thresholds.ALL_KEPT_BELOW
        sample_size = max(int(impostors * _SAMPLED_SHARE), _LEAST_SAMPLE) if is_large else 2000
        sample = self._sample(sample_size)
        self._bands = [Band(far, impostors, sample, deviations, self._error) for far in fars]
        self._common = [band for far, band in zip(fars, self._bands, strict=True) if far > _COMMON]
        self._rare = [band for band in self._bands if band not in self._common]
        self._rare_from = min((band.low for band in self._rare), default=2.0)
        # Fine steps where the thresholds are, and coarse ones for a picture of the rest.
        share_below = max(1 - 4 * max(fars), 0)
        fine = np.linspace(sample[int(len(sample) * share_below)], 1, 257)
        coarse = np.linspace(-1.001, 1, 101)
        self._edges = np.unique(np.append(fine, coarse).astype(np.float32))
        # Counts below this edge only serve the picture and the uncertainty.
        # They are estimated from a part of each row.
        self._exact_from = 0
        if is_large:
            common_below = sample[int(len(sample) * (1 - _COMMON))]
            self._exact_from = int(self._edges.searchsorted(common_below))

    def run(self) -> Sweep | None:
        size = len(self._embeddings)
        edges = self._edges
        genuine, impostor = np.zeros((2, self._groups.max() + 1, len(edges)))
        rows = np.zeros(size, ROW)
        for first, counts, entries in self._rows():
            groups = self._groups[first : first + len(entries)]
            np.add.at(genuine, groups, counts[:, : len(edges)])
            np.add.at(impostor, groups, counts[:, len(edges) :])
            rows[first : first + len(entries)] = entries
        found = [band.threshold(self._scores) for band in self._bands]
        if None in found:
            return None
        exact = np.array(found, float)
        accepted = np.zeros(len(exact), int)
        for _, twins in self._blocks():
            accepted += (np.concatenate(twins)[:, None] > exact).sum(0)
        accepted = np.sum(job.all_gather_array(accepted), 0)
        genuine = np.sum(job.all_gather_array(genuine), 0)
        impostor = np.sum(job.all_gather_array(impostor), 0)
        impostor = np.maximum.accumulate(impostor[:, ::-1], axis=1)[:, ::-1]
        owners = np.arange(size) // self._height % job.world_size()
        rows = np.stack(job.all_gather_array(rows))[owners, np.arange(size)]
        # In float64 like the thresholds, since one of these pairs may be the one that sets a threshold.
        rows["nearest_other_score"] = self._scores(np.arange(size), rows["nearest_other"])
        return Sweep(exact.tolist(), (accepted // 2).tolist(), rows, edges, genuine, impostor)

    def _rows(self) -> Iterator[tuple[int, np.ndarray, list[tuple[Any, ...]]]]:
        """For each block: its first image, and each image's counts and entry of ROW. Fills the bands."""
        embeddings = self._embeddings
        threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        products = np.empty((self._height, len(embeddings)), np.float32)

        def rows_of(part: list[tuple[int, np.ndarray, np.ndarray]]) -> list[tuple[Any, ...]]:
            return [self._row(image, twins, row) for image, twins, row in part]

        with ThreadPoolExecutor(threads) as pool:
            for first, twins in self._blocks():
                scores = np.matmul(
                    embeddings[first : first + len(twins)], self._gallery.T, products[: len(twins)]
                )
                work = list(zip(itertools.count(first), twins, scores, strict=False))
                share = -(-len(twins) // threads)
                parts = [work[at : at + share] for at in range(0, len(work), share)]
                done = pool.map(rows_of, parts)
                picked, above, counts, entries = zip(*itertools.chain(*done), strict=True)
                self._keep(first, scores, picked, np.sum(above, axis=0))
                yield first, np.array(counts), list(entries)

    def _row(self, image: int, twins: np.ndarray, row: np.ndarray) -> tuple[Any, ...]:
        row[self._starts[image] : self._ends[image]] = -np.inf
        coarse = self._edges[: self._exact_from]
        fine = self._edges[self._exact_from :]
        top = _sorted_from(row, min(fine[0], twins.min(initial=2) - 2 * self._error))
        some = np.sort(row[image % self._stride :: self._stride])
        above = len(some) - some.searchsorted(np.append(self._edges[0], coarse))
        estimates = above[1:] * ((len(row) - len(twins) - 1) / max(above[0], 1))
        counts = np.concatenate(
            [
                len(twins) - np.sort(twins).searchsorted(self._edges),
                estimates,
                len(top) - top.searchsorted(fine),
            ]
        )
        picked, above_bands = self._pick(row, self._ends[image])
        return picked, above_bands, counts, self._rank(image, twins, row, top)

    def _blocks(self) -> Iterator[tuple[int, list[np.ndarray]]]:
        """For each of this rank's blocks: its first image, and each image's float64 scores with its twins."""
        size = len(self._embeddings)
        for first in range(0, size, self._height)[job.rank() :: job.world_size()]:
            end = min(first + self._height, size)
            twins = []
            # A few rows at a time, since each row is multiplied with the twins of all of them.
            for start in range(first, end, _TWIN_ROWS_AT_ONCE):
                twins += self._twin_scores(np.arange(start, min(start + _TWIN_ROWS_AT_ONCE, end)))
            yield first, twins

    def _twin_scores(self, images: np.ndarray) -> list[np.ndarray]:
        columns = np.arange(self._starts[images[0]], self._ends[images[-1]])
        parts = np.array_split(columns, -(-len(columns) // _COLUMNS_AT_ONCE))
        own = self._embeddings[images].astype(float)
        scores = np.concatenate([own @ self._gallery[part].astype(float).T for part in parts], axis=1)
        is_twin = (self._starts[images, None] == self._starts[columns]) & (images[:, None] != columns)
        return np.split(scores[is_twin], np.cumsum(is_twin.sum(axis=1))[:-1])

    def _sample(self, count: int) -> np.ndarray:
        """The rising scores of impostor pairs, drawn evenly and with replacement."""
        size = len(self._embeddings)
        random = np.random.default_rng(0)
        others = size - (self._ends - self._starts)
        first = np.repeat(np.arange(size), random.multinomial(count, others / others.sum()))
        second = (self._ends[first] + random.integers(others[first])) % size
        return np.sort(self._scores(first, second, np.float32))

    def _pick(self, row: np.ndarray, start: int) -> tuple[np.ndarray, list[int]]:
        """The columns that any band needs, and how many lie above each common one."""
        right = row[start:]
        above = []
        wanted = right >= self._rare_from
        for band in self._common:
            is_above = right > band.high
            above.append(int(np.count_nonzero(is_above)))
            wanted |= (right >= band.low) ^ is_above
        return start + np.flatnonzero(wanted), above

    def _keep(self, first: int, scores: np.ndarray, picked: Sequence[np.ndarray], above: np.ndarray) -> None:
        rows = np.repeat(np.arange(len(picked)), list(map(len, picked)))
        columns = np.concatenate(picked)
        pairs = np.empty(len(rows), PAIR)
        pairs["first"] = first + rows
        pairs["second"] = columns
        pairs["score"] = scores[rows, columns]
        for band in self._bands:
            band.keep_from(pairs)
        for band, count in zip(self._common, above.tolist(), strict=True):
            band.above += count
        for band in self._rare:
            band.above += int(np.count_nonzero(pairs["score"] > band.high))

    def _rank(self, image: int, twins: np.ndarray, row: np.ndarray, top: np.ndarray) -> tuple[Any, ...]:
        """The image's entry of ROW, without `nearest_other_score`. Ties count against the image.

        `top` are the image's highest scores with other classes.
        """
        nearest = row.argmax()
        if not len(twins):
            return 0, 0, nearest, 0, 0, 0, 0, 0
        rising = np.sort(twins)
        upper = (rising + self._error).astype(np.float32)
        low = top.searchsorted((rising - self._error).astype(np.float32))
        high = top.searchsorted(upper)
        ahead = len(top) - high
        unsure = np.flatnonzero(low < high)
        if unsure.size:
            close_scores = np.unique(np.concatenate([top[low[at] : high[at]] for at in unsure]))
            near = np.flatnonzero(np.isin(row, close_scores))
            exact = np.sort(self._scores(np.full(len(near), image), near))
            ahead += np.sort(row[near]).searchsorted(upper) - exact.searchsorted(rising - TIE)
        found = len(twins) - rising.searchsorted(rising - TIE)
        farthest = self._starts[image] + twins.argmin()
        if farthest >= image:  # `twins` leaves out the image itself.
            farthest += 1
        precision = (found / (found + ahead)).sum() / len(twins)
        rank = ahead[-1] + 1
        return len(twins), rank, nearest, farthest, 0, rising[-1], rising[0], precision

    def _scores(self, first: np.ndarray, second: np.ndarray, dtype: type = float) -> np.ndarray:
        scores: np.ndarray = np.empty(len(first), dtype)
        for start in range(0, len(first), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            left = self._embeddings[first[part]]
            right = self._gallery[second[part]]
            scores[part] = np.einsum("ij,ij->i", left, right, dtype=dtype)
        return scores


def _sorted_from(row: np.ndarray, lowest: float) -> np.ndarray:
    """Sorting all of a row would cost nearly as much as its products."""
    wanted = row >= np.float32(lowest)
    below = len(row) - int(np.count_nonzero(wanted))
    top = row[np.flatnonzero(wanted)] if below > 0.7 * len(row) else np.partition(row, below - 1)[below:]
    top.sort()
    return top
