"""Pictures of a verification result."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from plsc.evaluation.roc import Roc


def plot_file(folder: Path, name: str, kind: str) -> Path:
    return folder / f"{name.replace('/', '_')}_{kind}.png"


def save_plots(roc: Roc, name: str, folder: Path) -> None:
    """Write NAME_scores.png and, where there are pairs of both kinds, NAME_roc.png."""
    drawings = {"scores": _draw_histograms, **({"roc": _draw_curve} if roc.defined else {})}
    for kind, draw in drawings.items():
        figure = Figure(figsize=(6, 4), dpi=130, layout="constrained")
        axes = figure.subplots()
        draw(axes, roc)
        axes.set_title(name, parse_math=False)
        axes.grid(alpha=0.3)
        figure.savefig(plot_file(folder, name, kind))


def _draw_curve(axes: Axes, roc: Roc) -> None:
    finest = min(1 / len(roc.impostor), 0.1)
    fars, tars = zip(*map(roc.nearest_point, np.geomspace(finest, 1, 500)), strict=True)
    axes.step(np.maximum(fars, finest / 2), tars, where="post")
    axes.set(xscale="log", xlim=(finest, 1), ylim=(0, 1.01))
    axes.set(xlabel="False-accept rate", ylabel="True-accept rate")


def _draw_histograms(axes: Axes, roc: Roc) -> None:
    kinds = {"same": (roc.genuine, "tab:blue"), "different": (roc.impostor, "tab:orange")}
    present = {kind: value for kind, value in kinds.items() if len(value[0])}
    ends = np.array([scores[[0, -1]] for scores, _ in present.values()], np.float64)
    edges = np.linspace(ends.min() - 1e-3, ends.max() + 1e-3, 61)
    for kind, (scores, colour) in present.items():
        share = np.histogram(scores, edges)[0] / len(scores)
        axes.stairs(
            share, edges, fill=True, alpha=0.55, color=colour, label=f"{kind} ({len(scores):,} pairs)"
        )
    axes.set(xlabel="Cosine similarity", ylabel="Share of the pairs of that kind")
    axes.legend()
