"""Put half of LFWcrop's people who have four images or more into two folders, and find them again.

python benchmarks/split_people.py MODEL lfwcrop/images LANDMARKS
"""

import csv
import sys
import tempfile
from pathlib import Path

from prepare_data import link

from plsc.commands import run

THRESHOLDS, MOST_IMAGES = (0.45, 0.5, 0.55, 0.6), 8


def main(model: str, images: str, landmarks: str) -> None:
    people = [sorted(folder.iterdir())[:MOST_IMAGES] for folder in sorted(Path(images).iterdir())]
    people = [paths for paths in people if len(paths) > 1]
    split = {paths[0].parent.name for paths in [each for each in people if len(each) >= 4][::2]}
    with tempfile.TemporaryDirectory() as folder:
        for paths in people:
            for number, path in enumerate(paths):
                second = path.parent.name in split and number % 2
                link(path, Path(folder, "ab"[second], path.parent.name, path.name))
        flags = [
            f"--model={model}",
            f"--landmarks={landmarks}",
            f"--threshold={THRESHOLDS[0]}",
            "--mirror=False",
        ]
        assert (
            run("dataset", ["duplicates", f"{folder}/a", f"{folder}/b", *flags, f"--output={folder}/p.csv"])
            == 0
        )
        with open(f"{folder}/p.csv", encoding="utf-8-sig", newline="") as text:
            rows = list(csv.DictReader(text))
    print(f"{len(split)} of {len(people)} people were split")
    for threshold in THRESHOLDS:
        right = [row["first"][2:] == row["second"][2:] for row in rows if float(row["cosine"]) > threshold]
        recall, precision = sum(right) / len(split), sum(right) / len(right)
        print(f"above {threshold}: recall {recall:.3f}, precision {precision:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
