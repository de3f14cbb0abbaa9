"""Score a model before tuning, after the `finetune` recipe, and after `peer.py` at the same wall time.

python -m benchmarks.tuning.compare MODEL SET [--no_mirror] [--set NAME=VALUE ...]

SET comes from `prepare_data.py`. The score is the mAP among classes that were not trained on, without
mirroring. Both clocks cover loading the model and reading the images, and neither covers imports.
"""

import argparse
import contextlib
import dataclasses
import io
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

import plsc
from benchmarks.tuning import peer


class TorchEmbedder:
    """A PyTorch network in the place of a `plsc.Model`'s own, so that the same code scores both."""

    def __init__(self, network: torch.nn.Module, image_size: int) -> None:
        self._network = network
        self.image_size = image_size
        self.embedding_size = self(np.zeros((1, 3, image_size, image_size), np.float32)).shape[1]

    @torch.no_grad()
    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self._network(torch.tensor(images).contiguous(memory_format=torch.channels_last)).numpy()


def score(model: plsc.Model, scored: Path) -> float:
    return 100 * plsc.evaluate(model, scored)["map"]


def run_recipe(start: peer.Start, training: Path, **settings: Any) -> Path:
    """The best checkpoint."""
    with contextlib.redirect_stdout(io.StringIO()):
        run = plsc.train(
            "finetune",
            pretrained=start.pretrained,
            data_dir=training,
            image_size=start.image_size,
            **settings,
        )
    return run.best


def summary(values: list[float]) -> str:
    return f"{np.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", choices=peer.MODELS)
    parser.add_argument("folder", type=Path, metavar="SET")
    parser.add_argument("--pretrained", help="where the model is, such as the face model's ONNX file")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--dev", action="store_true", help="use the parts for choosing settings")
    parser.add_argument("--no_mirror", action="store_true", help="neither side flips its training images")
    parser.add_argument("--no_neck", action="store_true", help="the peer has no norm behind its features")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="settings of the recipe")
    return parser.parse_args()


def main() -> None:
    given = parse_flags()
    start = peer.MODELS[given.model]
    if given.pretrained:
        start = dataclasses.replace(start, pretrained=given.pretrained)
    training = given.folder / ("dev_train" if given.dev else "train")
    scored = given.folder / ("dev" if given.dev else "test")
    settings = {name: yaml.safe_load(value) for name, value in (each.split("=", 1) for each in given.set)}
    if given.no_mirror:
        settings["random_mirror"] = False

    original = plsc.load(start.pretrained, mirror=False, image_size=start.image_size)
    before = score(original, scored)
    print(f"before: {before:.1f}", flush=True)
    # A network's first use imports its code.
    peer.load_network(start.pretrained)

    recipe_scores: list[float] = []
    peer_scores: list[float] = []
    times: list[float] = []
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as output:
            began = time.monotonic()
            best = run_recipe(start, training, output=output, seed=seed, **settings)
            seconds = time.monotonic() - began
            recipe_scores.append(score(plsc.load(best, mirror=False), scored))
        network = peer.tune(start, training, seconds, seed, not given.no_mirror, not given.no_neck)
        tuned = dataclasses.replace(original, embedder=TorchEmbedder(network, start.image_size))
        peer_scores.append(score(tuned, scored))
        times.append(seconds)
        print(f"seed {seed}, {seconds:.0f} s: recipe {recipe_scores[-1]:.1f}, peer {peer_scores[-1]:.1f}")

    print("| Model, set | Seconds | Before | Recipe | PyTorch script |")
    print(
        f"| {given.model}, {given.folder.name} | {np.mean(times):.0f} | {before:.1f} "
        f"| {summary(recipe_scores)} | {summary(peer_scores)} |"
    )


if __name__ == "__main__":
    main()
