"""Put half of LFWcrop's people who have four images or more into two folders, and find them again.

python benchmarks/split_people.py MODEL lfwcrop/images [LANDMARKS]

Any other folder of classes works too. With landmarks, the model is taken for one of InsightFace's kind.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from prepare_data import link

import plsc
from plsc.data import open_dataset
from plsc.data.landmarks import Landmarks
from plsc.search.chance import pairs_beyond_chance
from plsc.search.duplicates import class_means
from plsc.search.near_pairs import near_pairs

THRESHOLDS = (0.5, 0.55, 0.6)
MOST_IMAGES = 8


def main(model_path: str, images: str, landmarks: str | None = None) -> None:
    folders = [folder for folder in sorted(Path(images).iterdir()) if folder.is_dir()]
    people = [sorted(folder.iterdir())[:MOST_IMAGES] for folder in folders]
    people = [paths for paths in people if len(paths) > 1]
    with_four_images = [paths for paths in people if len(paths) >= 4]
    split = {paths[0].parent.name for paths in with_four_images[::2]}
    model = plsc.load(model_path, mirror=False, preprocessing="insightface" if landmarks else None)
    options = model.options(landmarks=Landmarks([Path(landmarks)]) if landmarks else None)
    with tempfile.TemporaryDirectory() as folder:
        for paths in people:
            for number, path in enumerate(paths):
                half = "b" if path.parent.name in split and number % 2 else "a"
                link(path, Path(folder, half, path.parent.name, path.name))
        dataset = open_dataset([f"{folder}/a", f"{folder}/b"])
        means, _ = class_means(dataset, model.embedder, options)
    names = np.array([name[2:] for name in dataset.class_names])

    def show(title: str, pairs: np.ndarray) -> None:
        right = np.count_nonzero(names[pairs[:, 0]] == names[pairs[:, 1]])
        print(f"{title}: {right} of them found, and {len(pairs) - right} other pair(s)")

    print(f"{len(split)} of {len(people)} people were split")
    for threshold in THRESHOLDS:
        show(f"above {threshold}", near_pairs(means, threshold)[0])
    pairs, _, threshold = pairs_beyond_chance(means)
    show(f"above the set's own {threshold}", pairs)
    pairs, _, threshold = pairs_beyond_chance(means[: len(people)])
    print(f"Without the second folders, above {threshold}: {names[pairs].tolist()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
