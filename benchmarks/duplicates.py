"""Planted pairs among the mean embeddings of a million classes: python benchmarks/duplicates.py [CLASSES]"""

import sys

import numpy as np

from plsc.evaluation.embedding import unit_rows
from plsc.search.near_pairs import near_pairs

SIZE = 512
PLANTED = 2000
THRESHOLD = 0.5
COSINES = (0.55, 0.6, 0.7, 0.8)


def main(classes: int) -> None:
    """Random directions are the hardest case for an index, since they form no clusters."""
    random = np.random.default_rng(0)
    means = np.empty((classes, SIZE), np.float32)
    for part in np.array_split(means, 100):
        part[:] = unit_rows(random.standard_normal(part.shape, np.float32))
    planted = np.sort(random.choice(classes, (len(COSINES), PLANTED, 2), replace=False))
    for cosine, pairs in zip(COSINES, planted, strict=True):
        first, second = means[pairs.T]
        across = unit_rows(second - (first * second).sum(1, keepdims=True) * first)
        means[pairs[:, 1]] = cosine * first + np.sqrt(1 - cosine**2) * across
    found = set(map(tuple, near_pairs(means, THRESHOLD)[0].tolist()))
    print(f"{len(found):,} pairs")
    for cosine, pairs in zip(COSINES, planted.tolist(), strict=True):
        print(f"at cosine {cosine}: {np.mean([tuple(pair) in found for pair in pairs]):.1%} found")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
