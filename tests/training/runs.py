"""Tiny runs of the real trainer, and ways to compare what they leave."""

import json
import time

import numpy as np

from plsc.checkpoint import open_checkpoint
from plsc.commands import run
from plsc.commands.train import read_layers

TINY = {
    "config_file": "quickstart",
    "backbone": "tests.training.tiny_nets:TinyNet",
    "image_size": 4,
    "embedding_size": 8,
    "num_classes": 53,
    "sample_ratio": 0.2,
    "batch_size": 12,
    "num_workers": 0,
    "lr": 2,
    "train_num": 12,
    "warmup_num": 2,
    "log_interval_step": 1,
    "do_validation_while_train": False,
}


def flags(output, **settings):
    settings = {**TINY, "output": output, **settings}
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def read_settings(arguments):
    return read_layers(arguments).settings


def train(output, status=0, **settings):
    """Train in this process, and return `output`."""
    assert run("train", flags(output, **settings)) == status
    return output


def metrics(output):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    lines = (output / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def history(output):
    """metrics.jsonl without its timings."""
    keys = ("step", "epoch", "loss", "lr", "loss_scale", "skipped_steps")
    return [[record[key] for key in keys] for record in metrics(output)]


def saved_steps(output):
    return sorted(int(path.name.removeprefix("step-")) for path in output.glob("step-*"))


def tensor_files(run):
    return {path.name: path.read_bytes() for path in open_checkpoint(run).path.glob("*.safetensors")}


def weights(run):
    """The backbone's tensors and, by class, the centres and their optimizer state."""
    checkpoint = open_checkpoint(run)
    parts = [tables for _, tables in checkpoint.tables(range(checkpoint.num_classes))]
    tables = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {**checkpoint.backbone_weights(), **tables}


def assert_same_weights(run, other, tolerance=0.0):
    found = weights(run)
    wanted = weights(other)
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_allclose(found[name], array, 0, tolerance * np.abs(array).max(), err_msg=name)


def wait_until(ready, seconds=120):
    deadline = time.monotonic() + seconds
    while not ready():
        assert time.monotonic() < deadline
        time.sleep(0.02)
