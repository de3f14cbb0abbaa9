"""How often a 95% interval holds the true score, over 400 samples of simulated people."""

import sys
from itertools import product
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from tests.evaluation.simulated import coverage  # noqa: E402

if __name__ == "__main__":
    print("| People | Images each | TAR at FAR 0.01 | Covered | Rank-1 | Covered | mAP | Covered |")
    print("|---|---|---|---|---|---|---|---|")
    for (people, shots), noise in product(((20, 2), (20, 6), (100, 4)), (0.5, 0.7, 1.1)):
        found = coverage(people, shots, noise, 0.01, 400)
        cells = (f"{found[name][0]:.3f} | {found[name][1]:.1%}" for name in ("tar@0.01", "rank1", "map"))
        print(f"| {people} | {shots} | {' | '.join(cells)} |", flush=True)
