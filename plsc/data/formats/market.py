"""Images that are named as Market-1501's are: 0002_c1s1_000451_03.jpg is person 2 in camera 1."""

import numpy as np

from plsc.data.cameras import JUNK, MARKET_NAME
from plsc.data.dataset import StoredDataset, group_by_class
from plsc.data.formats.folders import Tree
from plsc.data.images.sources import ImageFiles
from plsc.data.labels import named_labels
from plsc.data.names import ClassNames

TRAINING_FOLDER = "bounding_box_train"


def open_market(tree: Tree) -> StoredDataset | None:
    """None unless every image has such a name, and lies in `tree` itself or in its person's folder."""
    found, junk = [], 0
    for folder in sorted(tree.listings):
        for name in tree.names(folder):
            if not (match := MARKET_NAME.match(name)) or folder not in ("", match[1]):
                return None
            junk += match[1] == JUNK
            found += [] if match[1] == JUNK else [(f"{folder}/{name}".lstrip("/"), *match.groups())]
    if not found:
        return None
    paths, people, cameras = zip(*found, strict=True)
    order, labels, ends = group_by_class(named_labels(people))
    images = ImageFiles.of((paths[position] for position in order), tree.root)
    left_out = tree.left_out() + [f"{junk:,} image(s) of identity {JUNK}"] * bool(junk)
    dataset = StoredDataset(images, ClassNames.of(tree.root.name, labels), ends, left_out=left_out)
    dataset.cameras = np.array(cameras, np.int64)[order]
    return dataset
