"""Time scoring and search on made-up embeddings: `python benchmarks/scoring.py pairs|search`.

pairs   all pairs of --images embeddings, beside the bare matrix products
search  --queries in a gallery of --images, beside faiss's exact search (pip install faiss-cpu)
"""

import argparse
import resource
import time
from collections.abc import Callable

import numpy as np

from plsc.evaluation.all_pairs import score_all_pairs
from plsc.evaluation.pair_sweep import SCORES_AT_ONCE
from plsc.evaluation.searching import nearest_identities

DIMENSIONS, IMAGES_A_CLASS = 512, 10


def people(images: int, noise: float) -> np.ndarray:
    random, rows = np.random.default_rng(0), np.empty((images, DIMENSIONS), np.float32)
    for part in np.array_split(rows.reshape(-1, IMAGES_A_CLASS, DIMENSIONS), max(images // 10_000, 1)):
        part[...] = noise * random.standard_normal(part.shape, np.float32) + random.standard_normal(
            part[:, :1].shape, np.float32
        )
        part /= np.linalg.norm(part, axis=2, keepdims=True)
    return rows


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_pairs(rows: np.ndarray, ends: np.ndarray) -> None:
    def products() -> float:
        """A tenth of the blocks, which all cost the same."""
        out = np.empty((min(SCORES_AT_ONCE // len(rows), len(rows) // 10), len(rows)), np.float32)
        firsts = range(0, len(rows) // 10, len(out))
        spent = seconds(lambda: [np.matmul(rows[at : at + len(out)], rows.T, out) for at in firsts])
        return spent * len(rows) / (len(firsts) * len(out))

    summary: dict[str, float | None] = {}
    before, spent = products(), seconds(lambda: summary.update(score_all_pairs(rows, ends)[0]))
    bare = (before + products()) / 2
    print(f"rank1 {summary['rank1']:.3f}, map {summary['map']:.3f}, tar@0.0001 {summary.get('tar@0.0001')}")
    print(f"{spent:.1f} s, {spent / bare:.2f}x the {bare:.1f} s of every image's products with all")
    print(
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB, with embeddings "
        "and imports"
    )


def measure_search(gallery: np.ndarray, ends: np.ndarray, count: int, top_k: int = 5) -> None:
    import faiss

    index, queries = faiss.IndexFlatIP(DIMENSIONS), people(count, 1.0)
    index.add(gallery)
    found: dict[str, np.ndarray] = {}
    jobs = {
        "plsc": lambda: found.update(
            plsc=np.array([each[0][1] for each in nearest_identities(queries, gallery, ends, top_k)])
        ),
        "faiss": lambda: found.update(faiss=index.search(queries, top_k)[1][:, 0]),
    }
    times = np.array([[seconds(job) for job in jobs.values()] for _ in range(3)])
    for name, spent in zip(jobs, times.T, strict=True):
        print(f"{name:<6}{np.median(spent):>7.2f} s ({spent.min():.2f} to {spent.max():.2f})")
    print(
        f"ratio {np.median(times[:, 0] / times[:, 1]):.2f}; the same nearest image for "
        f"{np.mean(found['plsc'] == found['faiss']):.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("pairs", "search"))
    parser.add_argument("--images", type=int, help="default: 100,000 for pairs and 1,000,000 for search")
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--noise", type=float, default=2.0, help="of an image, beside 1 for its identity")
    options = parser.parse_args()
    images = options.images or (100_000 if options.what == "pairs" else 1_000_000)
    rows, ends = people(images, options.noise), np.arange(IMAGES_A_CLASS, images + 1, IMAGES_A_CLASS)
    if options.what == "pairs":
        measure_pairs(rows, ends)
    else:
        measure_search(rows, ends, options.queries)


if __name__ == "__main__":
    main()
