"""One HTML page of validation results."""

import io
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from plsc.data import ImageSource
from plsc.declarations.values import Size, sides
from plsc.evaluation import pages
from plsc.evaluation.details import Details, Pair
from plsc.evaluation.plots import figures
from plsc.evaluation.protocol import Result

_THUMBNAIL = 112


def render(model: str, image_size: Size, results: Mapping[str, Result]) -> str:
    parts = [
        pages.head("Validation report"),
        f"<p>Model: {escape(model)}. The pictures are as the model saw them.</p>",
    ]
    for name, result in results.items():
        parts += [
            f"<h2>{escape(name)}</h2>",
            *_table(result),
            *(f"<p>{escape(note)}</p>" for note in result.notes),
        ]
        if result.details:
            parts += _details(result.details, image_size)
    return "\n".join(parts)


def _table(result: Result) -> Iterator[str]:
    shown = {name: f"{value} ({reach})" if reach else value for name, value, reach in result.shown()}
    fars = [key.removeprefix("tar@") for key in shown if key.startswith("tar@")]
    if fars:
        yield "<table><tr><th>False-accept rate<th>True-accept rate<th>Accept a pair above the cosine"
        yield from (
            f"<tr><td>{far}<td>{shown.pop(f'tar@{far}')}<td>{shown.pop(f'threshold@{far}')}" for far in fars
        )
        yield "</table>"
    yield "<table>"
    yield from (f"<tr><th>{escape(key)}<td>{value}" for key, value in shown.items())
    yield "</table>"


def _details(details: Details, image_size: Size) -> Iterator[str]:
    for kind, figure in figures(details):
        figure.savefig(buffer := io.BytesIO(), format="png")
        yield pages.picture(
            buffer, "png", "The ROC curve" if kind == "roc" else "The two kinds of pairs by score", "plot"
        )
    if not details.images or not details.threshold:
        return
    far, threshold = details.threshold
    at = f"the threshold of {threshold:.3f} (FAR {far:g})"
    sections = (
        (
            "Worst false accepts",
            f"Different identities above {at}.",
            [p for p in details.nearest_impostors if p[2] > threshold],
        ),
        (
            "Worst false rejects",
            f"One identity, and not above {at}.",
            [p for p in details.farthest_twins if p[2] <= threshold],
        ),
        (
            "Likely wrong labels",
            "The left image is nearer to the right one than to any of its own class.",
            details.strays,
        ),
    )
    for title, meaning, pairs in sections if details.strays is not None else sections[:2]:
        yield f"<h3>{title}</h3><p>{meaning}{'' if pairs else ' There are none.'}</p>"
        yield f'<div class="pairs">{"".join(_pairs(details.images, pairs or (), image_size))}</div>'


def _pairs(images: ImageSource, pairs: Sequence[Pair], image_size: Size) -> Iterator[str]:
    height, width = (max(side * _THUMBNAIL // max(sides(image_size)), 1) for side in sides(image_size))
    for *indices, cosine in pairs:
        names = [images.describe(int(index)) for index in indices]
        yield "<figure>"
        yield from pages.thumbnails(images, indices, (height, width))
        ends = "<br>".join(escape("/".join(name.split("/")[-2:])) for name in names)
        yield f"<figcaption><b>cosine {cosine:.3f}</b><br>{ends}</figcaption></figure>"
