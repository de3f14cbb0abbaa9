"""Pictures of a verification result."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from plsc.drafts import replacing
from plsc.evaluation.details import Curves, Details
from plsc.evaluation.roc import Roc

_BARS = 60
_INCHES = (6, 4)
_DPI = 130


def plot_file(folder: Path, name: str, kind: str) -> Path:
    return folder / f"{name.replace('/', '_')}_{kind}.png"


def is_plot(file: Path) -> bool:
    """Whether Matplotlib wrote it at our size. A picture that somebody has edited names another program."""
    try:
        with Image.open(file) as image:
            has_size = image.size == (_INCHES[0] * _DPI, _INCHES[1] * _DPI)
            return has_size and image.info.get("Software", "").startswith("Matplotlib")
    except Image.UnidentifiedImageError:
        return False


def save_plots(result: Roc | Details, name: str, folder: Path) -> None:
    """Write NAME_scores.png and, where there are pairs of both kinds, NAME_roc.png."""
    details = Details(result.curves()) if isinstance(result, Roc) else result
    for kind, figure in figures(details, name):
        with replacing(plot_file(folder, name, kind)) as draft:
            figure.savefig(draft)


def figures(details: Details, title: str = "") -> Iterator[tuple[str, Figure]]:
    curves = details.curves
    drawings = {"scores": _draw_histograms}
    if curves.genuine[0] and curves.impostor[0]:
        drawings["roc"] = _draw_curve
    for kind, draw in drawings.items():
        figure = Figure(figsize=_INCHES, dpi=_DPI, layout="constrained")
        axes = figure.subplots()
        draw(axes, curves)
        if details.threshold:
            far, cosine = details.threshold
            label = f"threshold {cosine:.3f}, at FAR {far:g}"
            position = cosine if kind == "scores" else far
            axes.axvline(position, color="black", linestyle="--", linewidth=1, label=label)
        if kind == "scores" or details.threshold:
            axes.legend()
        axes.set_title(title, parse_math=False)
        axes.grid(alpha=0.3)
        yield kind, figure


def _draw_curve(axes: Axes, curves: Curves) -> None:
    finest = min(1 / curves.impostor[0], 0.1)
    axes.plot(
        np.maximum(curves.impostor / curves.impostor[0], finest / 2), curves.genuine / curves.genuine[0]
    )
    axes.set(xscale="log", xlim=(finest, 1), ylim=(0, 1.01))
    axes.set(xlabel="False-accept rate", ylabel="True-accept rate")


def _draw_histograms(axes: Axes, curves: Curves) -> None:
    total = curves.genuine + curves.impostor
    low = curves.edges[total == total[0]][-1]
    high = curves.edges[min(int(np.count_nonzero(total)), len(total) - 1)]
    edges = np.linspace(low - 1e-3, high + 1e-3, _BARS + 1)
    for kind, counts, colour in (
        ("same identity", curves.genuine, "tab:blue"),
        ("different identities", curves.impostor, "tab:orange"),
    ):
        if counts[0]:
            share = -np.diff(np.interp(edges, curves.edges, counts, right=0)) / counts[0]
            axes.stairs(
                share, edges, fill=True, alpha=0.55, color=colour, label=f"{kind} ({counts[0]:,.0f} pairs)"
            )
    axes.set(xlabel="Cosine similarity", ylabel="Fraction of the pairs of that kind")
