"""One HTML page of results, with its pictures inside it. It has no script and loads nothing."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from PIL import Image

from plsc.data import ImageSource
from plsc.declarations.values import Size, sides
from plsc.evaluation.details import Details, Pair
from plsc.evaluation.plots import figures
from plsc.evaluation.protocol import Result

_THUMBNAIL = 112
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Validation report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h2, p, figcaption { overflow-wrap: anywhere }
h2 { border-top: 1px solid #ccc; padding-top: 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1rem }
th, td { padding: .15rem 1.5rem .15rem 0; text-align: left; border-bottom: 1px solid #eee }
.plot { width: 34rem; max-width: 100% }
.pairs { display: grid; grid-template-columns: repeat(auto-fill, 15rem); gap: 1.2rem }
figure { margin: 0 } figure img { max-width: 48%; margin-right: 2% } figcaption { font-size: .8rem }
</style>
<h1>Validation report</h1>"""


def render(model: str, image_size: Size, results: Mapping[str, Result]) -> str:
    parts = [_HEAD, f"<p>Model: {escape(model)}. The pictures are as the model saw them.</p>"]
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
        yield _picture(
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
        for name, pixels in zip(names, images.load(list(map(int, indices)), (height, width)), strict=True):
            Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=88)
            yield _picture(buffer, "jpeg", name)
        ends = "<br>".join(escape("/".join(name.split("/")[-2:])) for name in names)
        yield f"<figcaption><b>cosine {cosine:.3f}</b><br>{ends}</figcaption></figure>"


def _picture(content: io.BytesIO, kind: str, text: str, style: str = "") -> str:
    data = base64.b64encode(content.getvalue()).decode()
    text = escape(text)
    return f'<img class="{style}" alt="{text}" title="{text}" src="data:image/{kind};base64,{data}">'
