"""What sampling, bfloat16 centres and centres without momentum cost in accuracy, over paired seeds.

    python benchmarks/accuracy_costs.py omniglot omniglot OUT [FLAGS OF THE RUNS]
    python benchmarks/accuracy_costs.py lfwcrop splits OUT [FLAGS OF THE RUNS]

Runs of one seed share their first weights, batches and augmentation, and all are scored on the same trials.
Given the same OUT again, it goes on where it stopped.
"""

import argparse
import itertools
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from omniglot_one_shot import drawn_runs, embed, error_rate

from plsc.data import find_images

BASE = "ratio 0.1, float32, momentum"
BFLOAT16, NO_MOMENTUM = ["--center_dtype=bfloat16"], ["--center_momentum=0", "--center_lr_scale=10"]
CHOICES = {
    BASE: [],
    "ratio 1.0": ["--sample_ratio=1.0"],
    "ratio 0.3": ["--sample_ratio=0.3"],
    "sampling correction": ["--sampling_correction=True"],
    "bfloat16": BFLOAT16,
    "no momentum": NO_MOMENTUM,
    "bfloat16, no momentum": BFLOAT16 + NO_MOMENTUM,
}
ONE_SHOT_RUNS = 5000
MOST_IMAGES = 10  # of one person, or the few with hundreds would make most of the pairs

Score = Callable[[Path], float]


def omniglot(folder: Path) -> tuple[Path, Score]:
    """The 20-way one-shot error on the evaluation alphabets, by any two drawers."""
    runs = list(drawn_runs(folder / "evaluation", ONE_SHOT_RUNS, seed=0))
    return folder / "background", partial(error_rate, runs=runs)


def lfwcrop(folder: Path) -> tuple[Path, Score]:
    """The equal error rate over all pairs of the people whom training leaves out."""
    trained = {person.name for person in (folder / "train").iterdir()}
    people = [each for each in sorted((folder / "test/images").iterdir()) if each.name not in trained]
    paths = [path for person in people for path in find_images(person)[:MOST_IMAGES]]
    owners = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    first, second = np.triu_indices(len(paths), 1)
    same = owners[first] == owners[second]

    def score(run: Path) -> float:
        embeddings = embed(run, paths)
        return equal_error_rate((embeddings @ embeddings.T)[first, second], same)

    return folder / "train", score


def equal_error_rate(scores: np.ndarray, same: np.ndarray) -> float:
    genuine, impostor = np.sort(scores[same]), np.sort(scores[~same])
    rejected = np.arange(len(genuine)) / len(genuine)
    accepted = 1 - impostor.searchsorted(genuine) / len(impostor)
    return float(np.maximum(rejected, accepted).min())


def interval(differences: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval of the mean."""
    quantile = np.quantile(np.random.default_rng(0).standard_t(len(differences) - 1, 10**7), 0.975)
    reach = quantile * differences.std(ddof=1) / np.sqrt(len(differences))
    return differences.mean() - reach, differences.mean() + reach


def main() -> None:
    sets = {each.__name__: each for each in (omniglot, lfwcrop)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("recipe", choices=sets)
    parser.add_argument("data", type=Path, help="Omniglot's folder, or the splits of prepare_data.py")
    parser.add_argument("output", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    given, flags = parser.parse_known_args()
    if given.seeds < 2:
        parser.error("an interval needs two seeds or more")
    training_set, score = sets[given.recipe](given.data)
    command = [sys.executable, "-m", "plsc", "train", f"--config_file={given.recipe}", "--resume=True"]
    command += [f"--data_dir={training_set}", "--batch_size=64", "--sample_ratio=0.1", "--num_workers=0"]

    def train(seed: int, name: str) -> Path:
        run = given.output / f"{name}, seed {seed}"
        own = [*flags, *CHOICES[name], f"--seed={seed}", f"--output={run}"]
        one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
        done = subprocess.run([*command, *own], env=one_thread, capture_output=True, text=True)
        if done.returncode:
            pool.shutdown(wait=False, cancel_futures=True)
            sys.exit(f"{run}: {done.stderr}")
        return run

    errors: dict[str, list[float]] = {name: [] for name in CHOICES}
    planned = list(itertools.product(range(given.seeds), CHOICES))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for (_, name), run in zip(planned, pool.map(train, *zip(*planned, strict=True)), strict=True):
            errors[name].append(100 * score(run))
            print(f"{run.name}: {errors[name][-1]:.2f}%", flush=True)
    print("\n| | Error, % | Against the first row | 95% interval |\n|---|--:|--:|--:|")
    for name, each in errors.items():
        differences = np.subtract(each, errors[BASE])
        cost = "{:+.2f} | {:+.2f} to {:+.2f}".format(differences.mean(), *interval(differences))
        print(f"| {name} | {np.mean(each):.2f} | {'|' if name == BASE else cost} |")


if __name__ == "__main__":
    main()
