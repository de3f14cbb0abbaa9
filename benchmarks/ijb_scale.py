"""Time and memory of IJB scoring at IJB-C's size, on generated templates: all but embedding the images.

python benchmarks/ijb_scale.py [--pairs N]
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from plsc.commands.parser import Parser
from plsc.evaluation.embedding import unit_rows
from plsc.evaluation.ijb import pair_scores
from plsc.evaluation.ijb_files import read_pairs
from plsc.evaluation.roc import Roc

PEOPLE = 3531
TEMPLATES = 23124
DIMENSION = 512
NOISE = 1.7


def make_templates(random: np.random.Generator) -> np.ndarray:
    """Template t shows person t % PEOPLE."""
    people = random.standard_normal((PEOPLE, DIMENSION), np.float32)
    templates = np.empty((TEMPLATES, DIMENSION), np.float32)
    for part in np.split(templates, range(PEOPLE, TEMPLATES, PEOPLE)):
        part[:] = unit_rows(people[: len(part)] + NOISE * random.standard_normal(part.shape, np.float32))
    return templates


def write_pairs(file: Path, count: int, random: np.random.Generator) -> None:
    """Pairs in random order, which is the worst for the cache."""
    with open(file, "w") as text:
        for start in range(0, count, 50_000):
            first = random.integers(PEOPLE, size=min(50_000, count - start))
            second = random.integers(PEOPLE, TEMPLATES, len(first))
            rows = np.stack([first, second, first == second % PEOPLE], axis=1)
            text.write("%d %d %d\n" * len(rows) % tuple(rows.ravel().tolist()))


def main() -> None:
    parser = Parser("ijb_scale.py", __doc__)
    parser.add_argument("--pairs", type=int, default=15_700_000)
    count = parser.parse_args().pairs
    before = psutil.Process().memory_info().rss
    random = np.random.default_rng(0)
    templates = make_templates(random)
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(Path(folder, "pairs.txt"), count, random)
        started = time.perf_counter()
        pairs, same = read_pairs(Path(folder, "pairs.txt"), np.arange(TEMPLATES))
    read = time.perf_counter()
    summary = Roc(pair_scores(templates, pairs), same).summary((1e-6, 1e-5, 1e-4))
    scored = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{count:,} pairs of {TEMPLATES:,} templates x {DIMENSION}: {summary}")
    print(f"read and checked in {read - started:.1f} s, scored in {scored - read:.1f} s")
    print(
        f"peak memory {peak / 2**20:.0f} MiB, of which {(peak - before) / 2**20:.0f} MiB beyond the imports"
    )


if __name__ == "__main__":
    main()
