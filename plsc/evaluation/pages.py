"""HTML pages with their pictures inside them. They have no script and load nothing."""

import base64
import io
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from PIL import Image

from plsc.data import ImageSource
from plsc.settings.values import Size

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h2, p, figcaption { overflow-wrap: anywhere }
h2 { border-top: 1px solid #ccc; padding-top: 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1rem }
th, td { padding: .15rem 1.5rem .15rem 0; text-align: left; border-bottom: 1px solid #eee }
.plot { width: 34rem; max-width: 100% }
.pairs { display: grid; grid-template-columns: repeat(auto-fill, 15rem); gap: 1.2rem }
figure { margin: 0 } figure img { max-width: 48%; margin-right: 2% } figcaption { font-size: .8rem }
.search { display: grid; grid-template-columns: repeat(7, minmax(0, 7.5rem)); gap: .8rem; margin: 1rem 0 }
.search img { max-width: 100%; box-sizing: border-box; display: block; border: 3px solid #888 }
.right img { border-color: #1a7f37 } .wrong img { border-color: #cf222e }
</style>"""


def head(title: str) -> str:
    return f"{_HEAD}\n<title>{escape(title)}</title>\n<h1>{escape(title)}</h1>"


def is_page(file: Path, title: str) -> bool:
    """Whether it starts as our pages of that title do. Their style differs between releases."""
    with open(file, encoding="utf-8", errors="replace") as text:
        start = text.read(4096)
    opening = _HEAD.partition("\n      content=")[0]
    return start.startswith(opening) and f"<title>{escape(title)}</title>" in start


def thumbnails(images: ImageSource, indices: Iterable[int], size: Size) -> Iterator[str]:
    chosen = list(map(int, indices))
    for index, pixels in zip(chosen, images.load(chosen, size), strict=True):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=88)
        yield picture(buffer, "jpeg", images.describe(index))


def picture(content: io.BytesIO, kind: str, text: str, style: str = "") -> str:
    data = base64.b64encode(content.getvalue()).decode()
    text = escape(text)
    return f'<img class="{style}" alt="{text}" title="{text}" src="data:image/{kind};base64,{data}">'
