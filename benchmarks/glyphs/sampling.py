"""What sampling and the smaller storage of centres cost on the glyphs, in error and in time.

The runs of one seed share their initial weights and centres, batches and augmentation. They run one after
another. The centres' start, which costs all of them the same, is made once and is not timed.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.glyphs.runs import common_start, embedder, error, train

CHOICES = {
    "ratio 1": ["--sample_ratio=1"],
    "ratio 0.1": ["--sample_ratio=0.1"],
    "ratio 0.01": ["--sample_ratio=0.01"],
    "ratio 0.1, bfloat16 centres without momentum": [
        "--sample_ratio=0.1",
        "--center_dtype=bfloat16",
        "--center_momentum=0",
        "--center_lr_scale=10",
    ],
}
SEEDS = 3
STUDENT = 4.303  # the 97.5% quantile at two degrees of freedom


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="the folder of `plsc dataset glyphs`")
    parser.add_argument("output", type=Path)
    given, more = parser.parse_known_args()
    errors, minutes = np.empty((2, len(CHOICES), SEEDS))
    for seed in range(SEEDS):
        flags = ["--config_file=glyphs", f"--data_dir={given.data}", f"--seed={seed}"]
        flags += common_start(given.output / f"start, seed {seed}", flags)
        for row, (name, own) in enumerate(CHOICES.items()):
            run = train(given.output / f"{name}, seed {seed}", [*flags, *own, *more])
            errors[row, seed] = error(embedder(run.folder), given.data)
            minutes[row, seed] = run.seconds / 60
            print(f"{run.folder.name}: {errors[row, seed]:.2f}% in {minutes[row, seed]:.1f} min", flush=True)
    print("\n| | Rank-1 error, % | Against ratio 1 (95% interval) | Minutes |\n|---|--:|--:|--:|")
    for name, own, times in zip(CHOICES, errors, minutes, strict=True):
        cost = own - errors[0]
        reach = STUDENT * cost.std(ddof=1) / np.sqrt(SEEDS)
        shown = f"{cost.mean():+.1f} ({cost.mean() - reach:+.1f} to {cost.mean() + reach:+.1f})"
        if not reach:
            shown = ""
        print(f"| {name} | {own.mean():.1f} | {shown} | {times.mean():.1f} |")


if __name__ == "__main__":
    main()
