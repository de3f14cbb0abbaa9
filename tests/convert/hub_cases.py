"""Models in the hub's forms, with the features that timm or transformers gave for them.

`record_hub.py` writes the files in `hub`. A small model's file has its configs and its tensors, described as
in `cases.py`. A published model's has its name.
"""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

import plsc
from tests.convert.cases import draw

FOLDER = Path(__file__).with_name("hub")
STRIDE = 8  # Of a published model's features, only every eighth is stored.


def pixels(height, width):
    """Two RGB images of coarse squares and noise."""
    random = np.random.RandomState(0)
    squares = random.randint(40, 216, (2, -(-height // 8), -(-width // 8), 3)).repeat(8, 1).repeat(8, 2)
    return (squares[:, :height, :width] + random.randint(-40, 40, (2, height, width, 3))).astype("uint8")


def described(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def names(pattern):
    return sorted(file.stem for file in FOLDER.glob(f"{pattern}.json"))


def write(case, folder):
    folder.mkdir(exist_ok=True)
    for name, content in case["files"].items():
        (folder / name).write_text(json.dumps(content))
    arrays = {row[0]: draw(0, at, row) for at, row in enumerate(case["tensors"])}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    return folder


def written(name, folder):
    return write(described(name), folder / "model")


def tune(pretrained, output, **settings):
    usual = {"use_synthetic_dataset": True, "num_classes": 12, "holdout_share": 0, "num_workers": 0}
    usual |= {"batch_size": 32, "train_num": 4, "warmup_num": 1, "log_interval_step": 1}
    return plsc.train("finetune", pretrained=pretrained, output=output, **usual | settings).last
