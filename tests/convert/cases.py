"""Other trainers' weight files, made from the descriptions in `weights`.

A tensor is described as [name, shape, dtype, low, high], and drawn uniformly between the last two. Each
description also has the embeddings that the trainer's own code gave for exactly these draws, so a change to
`draw` or `pictures`, or to the tensors' order, voids them.
"""

import json
import pickle
from pathlib import Path

import numpy as np

from plsc.convert.torch_files import write_state_dict
from plsc.data import preprocess
from tests.evaluation import direct


def draw(seed, index, row):
    _, shape, dtype, low, high = row
    # RandomState, because NumPy keeps its stream the same in every release.
    return np.random.RandomState([seed, index]).uniform(low, high, shape).astype(dtype)


def pictures(seed):
    """Two RGB images: coarse squares of colour, finer squares and noise, added up."""
    random = np.random.RandomState(seed)
    total = np.full((2, 112, 112, 3), 128)
    for side, reach in ((16, 75), (4, 35), (1, 17)):
        squares = random.randint(-reach, reach + 1, (2, 112 // side, 112 // side, 3), dtype="int32")
        total += squares.repeat(side, 1).repeat(side, 2)
    return total.astype("uint8")


class StaticTensor:
    """Pickles the way paddle.save pickles a tensor of a static program."""

    def __init__(self, array):
        self.array = array

    def __reduce__(self):
        return eval, ("data", {"data": self.array})


class DynamicTensor:
    """Pickles the way paddle.save pickles a dynamic-graph parameter."""

    def __init__(self, name, array):
        self.pair = name, array

    def __reduce__(self):
        return tuple, (self.pair,)


def write_paddle(path, layout, arrays):
    path.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        tensor = StaticTensor(array) if layout["graph"] == "static" else DynamicTensor(name, array)
        (path / f"{name}.pdparam").write_bytes(pickle.dumps(tensor, protocol=4))
    (path / "meta.json").write_text(json.dumps(layout["meta.json"]))


class Case:
    def __init__(self, name):
        self.described = json.loads((Path(__file__).with_name("weights") / f"{name}.json").read_text())
        seed = self.described["seed"]
        self.arrays = {row[0]: draw(seed, at, row) for at, row in enumerate(self.described["tensors"])}
        self.images = preprocess(pictures(seed))

    def write(self, folder):
        path = folder / self.described["file"]
        if self.described["format"] == "paddle":
            write_paddle(path, self.described["layout"], self.arrays)
        else:
            write_state_dict(path, self.arrays)
        return path

    def check(self, checkpoint, tolerance=1e-5):
        found = [direct.unit(row) for row in checkpoint.embedder()(self.images)]
        np.testing.assert_allclose(found, self.described["embeddings"], rtol=0, atol=tolerance)
