"""The recipe `glyphs` in the trainer and in PyTorch, from the same start, with a picture."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure, SubFigure

from benchmarks.glyphs.runs import RawPixels, common_start, embedder, error, train
from plsc.data import open_dataset
from plsc.evaluation import Embedder, Options, embed_all

CONTENDERS = {"plsc": "", "PyTorch, dense": "dense", "PyTorch, compiled": "compiled"}
PROBES = 12
NEAREST = 4


def draw_curves(figure: SubFigure, curves: dict[str, dict[float, float]], classes: int) -> None:
    axes = figure.subplots()
    for (name, curve), colour in zip(curves.items(), ("tab:blue", "dimgray", "darkgray"), strict=True):
        axes.plot(list(curve), list(curve.values()), "o-", color=colour, label=name)
    axes.set(xlabel="Minutes on two CPU cores", ylabel="Rank-1 error, %", xlim=0, ylim=0)
    axes.set_title(f"Unseen characters and typefaces, among {classes:,}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def draw_matches(figure: SubFigure, model: Embedder, data: Path) -> None:
    gallery, probes = (open_dataset(data / "unseen" / part) for part in ("gallery", "probe"))
    known, asked = (embed_all(model, each.images, Options(mirror=False)) for each in (gallery, probes))
    figure.suptitle("Random probes (top) and their nearest classes; green is the right one", fontsize="large")
    grid = figure.subplots(1 + NEAREST, PROBES, subplot_kw={"xticks": [], "yticks": []})
    for column, probe in zip(grid.T, np.random.default_rng(0).permutation(len(probes)), strict=False):
        column[0].imshow(probes.images.load([probe], 32)[0])
        for axes, match in zip(column[1:], np.argsort(-known @ asked[probe]), strict=False):
            axes.imshow(255 - gallery.images.load([match], 32)[0])
            is_right = gallery.class_names[match] == probes.class_names[probes.labels[probe]]
            axes.spines[:].set(color="tab:green" if is_right else "lightgray", linewidth=1 + 2 * is_right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="the folder of `plsc dataset glyphs`")
    parser.add_argument("output", type=Path)
    given, more = parser.parse_known_args()
    flags = ["--config_file=glyphs", f"--data_dir={given.data}"]
    flags += common_start(given.output / "start", flags)
    flags += ["--save_interval_step=500", "--max_num_last_checkpoint=100", *more]
    runs = {name: train(given.output / (peer or name), flags, peer=peer) for name, peer in CONTENDERS.items()}
    print("| | Rank-1 error, % | Minutes |\n|---|--:|--:|")
    curves = {}
    for name, run in runs.items():
        curves[name] = {minutes: error(embedder(path), given.data) for minutes, path in run.saved().items()}
        print(f"| {name} | {list(curves[name].values())[-1]:.2f} | {run.seconds / 60:.1f} |")
    print(f"| Raw pixels | {error(RawPixels(32), given.data):.2f} | |")
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(2, 3))
    draw_curves(left, curves, open_dataset(given.data / "unseen/gallery").num_classes)
    draw_matches(right, embedder(runs["plsc"].folder), given.data)
    figure.savefig(given.output / "glyphs.png", dpi=100)


if __name__ == "__main__":
    main()
