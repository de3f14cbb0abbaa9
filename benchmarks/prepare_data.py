"""Make the splits that docs/reference/results.md trains on, as folders of links and copies.

python benchmarks/prepare_data.py hold_out omniglot/background OUT   # OUT/train, OUT/held_out
python benchmarks/prepare_data.py turn omniglot/background OUT       # eight classes of each character
python benchmarks/prepare_data.py flip omniglot/background OUT       # 30% in a wrong class's folder
python benchmarks/prepare_data.py lfwcrop lfwcrop OUT                # OUT/train, OUT/test, OUT/dev...
python benchmarks/prepare_data.py few_faces LFWCROP_OUT/dev_train OUT

The sets for fine-tuning have four parts that share no class. Results are reported from OUT/train and
OUT/test. Settings are chosen on OUT/dev_train and OUT/dev.

python benchmarks/prepare_data.py few_characters omniglot OUT
python benchmarks/prepare_data.py few_groceries GroceryStoreDataset/dataset OUT
python benchmarks/prepare_data.py few_lfw lfwcrop OUT
python benchmarks/prepare_data.py few_cfp cfp-dataset OUT
python benchmarks/prepare_data.py few_orl orl OUT                    # only the parts for choosing
"""

import argparse
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

HELD_OUT_ALPHABETS = ("Armenian", "Burmese", "Grantha", "Latin", "Sanskrit")
FLIPPED_SHARE = 0.3


def link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.symlink_to(source.resolve())


def drawings(source: Path) -> list[tuple[str, Path]]:
    """Each drawing and its character, from ALPHABET/characterNN or ALPHABET__characterNN folders."""
    paths = sorted(source.rglob("*.png"))
    return [("__".join(path.parent.relative_to(source).parts), path) for path in paths]


def hold_out(source: Path, output: Path) -> None:
    for character, path in drawings(source):
        part = "held_out" if character.startswith(HELD_OUT_ALPHABETS) else "train"
        link(path, output / part / character / path.name)


def turn(source: Path, output: Path) -> None:
    """Every quarter turn and mirror image of a character is a class of its own."""
    for character, path in drawings(source):
        link(path, output / character / path.name)
        with Image.open(path) as image:
            for move in Image.Transpose:
                folder = output / f"{character}__{move.name.lower()}"
                folder.mkdir(exist_ok=True)
                image.transpose(move).save(folder / path.name)


def flip(source: Path, output: Path) -> None:
    """A moved drawing's name starts with `flipped`."""
    found = drawings(source)
    random = np.random.default_rng(0)
    characters = sorted({character for character, _ in found})
    moved = set(random.choice(len(found), round(FLIPPED_SHARE * len(found)), replace=False))
    for number, (character, path) in enumerate(found):
        if number in moved:
            other = (characters.index(character) + random.integers(1, len(characters))) % len(characters)
            link(path, output / characters[other] / f"flipped_{path.name}")
        else:
            link(path, output / character / path.name)


def lfwcrop(source: Path, output: Path) -> None:
    """`test` is folds 6 to 10. To choose settings without them, `dev` is folds 1 and 2."""
    lines = (source / "pairs.txt").read_text().splitlines()[1:]
    folds = [lines[start : start + 600] for start in range(0, 6000, 600)]

    def people(chosen: Sequence[list[str]]) -> set[str]:
        return {word for fold in chosen for line in fold for word in line.split() if not word.isdigit()}

    for name, scored, unseen, train in (
        ("test", folds[5:], folds[5:], "train"),
        ("dev", folds[:2], folds[:2] + folds[5:], "dev_train"),
    ):
        link(source / "images", output / name / "images")
        pairs = [f"{len(scored)}\t300", *(line for fold in scored for line in fold)]
        (output / name / "pairs.txt").write_text("\n".join(pairs) + "\n")
        excluded = people(unseen)
        for path in (source / "images").glob("*/*"):
            if path.parent.name not in excluded:
                link(path, output / train / path.parent.name / path.name)


def few_characters(source: Path, output: Path) -> None:
    """Five drawings each of 50 characters. `dev` and `test` have ten each of 100, from other alphabets."""
    background = drawings(source / "background")
    held_out = [each for each in background if each[0].startswith(HELD_OUT_ALPHABETS)]
    others = [each for each in background if not each[0].startswith(HELD_OUT_ALPHABETS)]
    _link_some(others, 50, 5, output / "train")
    _link_some(held_out, 100, 10, output / "dev")
    _link_some(drawings(source / "evaluation"), 100, 10, output / "test")
    used = (*HELD_OUT_ALPHABETS, *(folder.name for folder in (output / "train").iterdir()))
    _link_some([each for each in background if not each[0].startswith(used)], 50, 5, output / "dev_train")


def few_groceries(source: Path, output: Path) -> None:
    """Twelve photos each of 20 products to train on, and 24 each of 20 other products to score."""
    found = [
        (path.parent.name, path) for part in ("train", "test") for path in (source / part).rglob("*.jpg")
    ]
    _deal(found, {"test": (20, 24), "dev": (20, 24), "train": (20, 12), "dev_train": (20, 12)}, output)


def few_lfw(source: Path, output: Path) -> None:
    """Five unaligned faces each of 50 people to train on, and of 100 other people to score.

    The parts for choosing have nobody from folds 6 to 10, which `lfwcrop` keeps for its test.
    """
    later_folds = set(" ".join((source / "pairs.txt").read_text().splitlines()[3001:]).split())
    found = [(path.parent.name, path) for path in (source / "images").glob("*/*")]
    reported = [each for each in found if each[0] in later_folds]
    for_choosing = [each for each in found if each[0] not in later_folds]
    _deal(reported, {"test": (100, 5), "train": (50, 5)}, output)
    _deal(for_choosing, {"dev": (100, 5), "dev_train": (50, 5)}, output)


def few_cfp(source: Path, output: Path) -> None:
    """Five frontal or profile faces each of 50 people to train on, and eight each of 60 others to score."""
    found = [(path.parents[1].name, path) for path in (source / "Data" / "Images").glob("*/*/*.jpg")]
    parts = {"test": (60, 8), "dev": (60, 8), "train": (50, 5), "dev_train": (50, 5)}
    _deal(found, parts, output)


def few_orl(source: Path, output: Path) -> None:
    """Ten faces each of 20 people to train on, and of the 20 others to score."""
    found = [(path.parent.name, path) for path in source.glob("*/*.pgm")]
    _deal(found, {"dev": (20, 10), "dev_train": (20, 10)}, output)


def _deal(found: Sequence[tuple[str, Path]], parts: Mapping[str, tuple[int, int]], output: Path) -> None:
    """Give each part its number of random classes, and that many random images of each."""
    random = np.random.default_rng(0)
    left = {name: [path for _, path in group] for name, group in groupby(sorted(found), lambda each: each[0])}
    for part, (classes, images) in parts.items():
        enough = [name for name, paths in left.items() if len(paths) >= images]
        for name in random.choice(enough, classes, replace=False):
            paths = left.pop(name)
            for number in random.choice(len(paths), images, replace=False):
                # The number keeps apart files of one name from several folders.
                link(paths[number], output / part / name / f"{number}_{paths[number].name}")


def few_faces(source: Path, output: Path) -> None:
    """Five images each of 50 people."""
    _link_some([(path.parent.name, path) for path in sorted(source.glob("*/*"))], 50, 5, output)


def _link_some(found: Sequence[tuple[str, Path]], classes: int, images: int, output: Path) -> None:
    by_class = {name: [path for _, path in group] for name, group in groupby(found, lambda each: each[0])}
    enough = [name for name, paths in by_class.items() if len(paths) >= images]
    for name in np.random.default_rng(0).choice(enough, classes, replace=False):
        for path in by_class[name][:images]:
            link(path, output / name / path.name)


if __name__ == "__main__":
    for_tuning = (few_characters, few_faces, few_groceries, few_lfw, few_cfp, few_orl)
    splits = {split.__name__: split for split in (hold_out, turn, flip, lfwcrop, *for_tuning)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("split", choices=splits)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    flags = parser.parse_args()
    if not flags.source.is_dir() or flags.output.exists():
        parser.error("the source must be a folder, and the output must not exist")
    splits[flags.split](flags.source, flags.output)
