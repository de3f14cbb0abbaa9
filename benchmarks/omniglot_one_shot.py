"""The 20-way one-shot error of a run on Omniglot (Lake, Salakhutdinov and Tenenbaum, Science 2015).

    python benchmarks/omniglot_one_shot.py RUN omniglot/all_runs
    python benchmarks/omniglot_one_shot.py RUN --held_out FOLDER

Each test drawing is given the class of the nearest of 20 examples. Choose settings with the second form,
on alphabets that were left out of training, so that the published runs stay a test.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import plsc
from plsc.backbones.embedder import WeightsEmbedder
from plsc.checkpoint import open_checkpoint
from plsc.commands.parser import Parser
from plsc.data import ImageFiles, find_images
from plsc.errors import UserError
from plsc.evaluation import Options, embed_all

WAYS = 20

# For each class of a run, its test drawing and its one example.
Run = list[tuple[Path, Path]]


def published_runs(folder: Path) -> Iterator[Run]:
    keys = sorted(folder.glob("run*/class_labels.txt"))
    if not keys:
        raise UserError(f"{folder} has no run01/class_labels.txt: give Omniglot's all_runs folder")
    for key in keys:
        paths = [folder / name for name in key.read_text().split()]
        if len(paths) != 2 * WAYS:
            raise UserError(f"{key} does not list {WAYS} pairs of a test image and its example")
        yield list(zip(paths[::2], paths[1::2], strict=True))


def drawn_runs(folder: Path, count: int, seed: int) -> Iterator[Run]:
    """Runs made as the published ones are: 20 characters of one alphabet, each by the same two drawers."""
    alphabets: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for image in find_images(folder):
        # Both ALPHABET/characterNN and ALPHABET__characterNN are in use. Files sort by drawer.
        alphabet = image.parent.relative_to(folder).as_posix().partition("character")[0]
        alphabets[alphabet][image.parent].append(image)
    usable = [list(characters.values()) for characters in alphabets.values() if len(characters) >= WAYS]
    if not usable:
        raise UserError(f"{folder} has no alphabet of {WAYS} or more characterNN folders")
    random = np.random.default_rng(seed)
    for number in range(count):
        characters = usable[number % len(usable)]
        chosen = [characters[index] for index in random.choice(len(characters), WAYS, replace=False)]
        fewest = min(chosen, key=len)
        if len(fewest) < 2:
            raise UserError(f"{fewest[0].parent} has one drawing, and a run needs two")
        tester, teacher = random.choice(len(fewest), 2, replace=False)
        yield [(drawings[tester], drawings[teacher]) for drawings in chosen]


def embed(run_folder: Path, paths: Sequence[Path]) -> np.ndarray:
    checkpoint = open_checkpoint(run_folder)
    plsc.init()
    embedder = WeightsEmbedder(checkpoint.architecture, checkpoint.backbone_weights())
    return embed_all(embedder, ImageFiles.of(paths), Options(checkpoint.preprocessing.mirror))


def error_rate(run_folder: Path, runs: list[Run]) -> float:
    paths, places = np.unique(np.array(runs, str).ravel(), return_inverse=True)
    embeddings = embed(run_folder, paths)
    wrong = 0
    for run in places.reshape(len(runs), WAYS, 2):
        tests, examples = embeddings[run.T]
        wrong += int(np.count_nonzero((tests @ examples.T).argmax(axis=1) != np.arange(WAYS)))
    return wrong / (len(runs) * WAYS)


def main() -> None:
    parser = Parser("omniglot_one_shot.py", __doc__)
    parser.add_argument("run", type=Path, help="a checkpoint or a run's output folder")
    parser.add_argument("all_runs", type=Path, nargs="?", help="the 20 published runs")
    parser.add_argument("--held_out", type=Path, help="draw runs from the alphabets in this folder instead")
    parser.add_argument("--runs", type=int, default=1000, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    if bool(flags.all_runs) == bool(flags.held_out):
        raise UserError("give either the all_runs folder or --held_out")
    if flags.runs < 1 or flags.seed < 0:
        raise UserError("--runs must be 1 or more, and --seed 0 or more")
    if flags.held_out:
        runs = list(drawn_runs(flags.held_out, flags.runs, flags.seed))
    else:
        runs = list(published_runs(flags.all_runs))
    error = error_rate(flags.run, runs)
    text = f"{WAYS}-way one-shot error {error:.2%} over {len(runs)} runs"
    print(json.dumps({"error": error, "runs": len(runs)}) if flags.json else text)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        print(f"omniglot_one_shot.py: {error}", file=sys.stderr)
        sys.exit(2)
