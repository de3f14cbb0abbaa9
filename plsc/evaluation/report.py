"""One HTML page of validation results."""

import io
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

from plsc.data import ImageSource
from plsc.evaluation import pages
from plsc.evaluation.details import Details, Pair
from plsc.evaluation.failed_searches import FailedSearches
from plsc.evaluation.label_check import LEAST_RANK1
from plsc.evaluation.plots import figures
from plsc.evaluation.protocol import Result
from plsc.settings.values import Size, sides

_TITLE = "Validation report"
_THUMBNAIL = 112
# The keys of a rate and of its threshold before the FAR, and their table's headings.
_BY_FAR = (
    (
        "tar@",
        "threshold@",
        ("False-accept rate (FAR)", "True-accept rate (TAR)", "Cosine threshold for a pair"),
    ),
    (
        "identification_rate@",
        "search_threshold@",
        ("Strangers accepted (FAR)", "Identification rate", "Cosine threshold for a search"),
    ),
)
_NAMES = {
    "accuracy": "Verification accuracy",
    "std": "Standard deviation of the accuracy over the folds",
    "cosine_threshold": "Cosine threshold with the best accuracy",
    "xnorm": "Mean length of the embeddings",
    "map": "Mean average precision (mAP)",
    "pairs": "Pairs",
    "same_pairs": "Pairs of the same identity",
    "images": "Images",
    "identities": "Identities",
    "probes": "Probe images",
    "strangers": "Probes of people who are not in the gallery",
    "cameras": "Cameras",
    "templates": "Templates",
}


def is_report(file: Path) -> bool:
    return pages.is_page(file, _TITLE)


def render(model: str, image_size: Size, results: Mapping[str, Result]) -> str:
    parts = [
        pages.head(_TITLE),
        f"<p>Model: {escape(model)}. The pictures are shown as the model saw them. "
        "A range in brackets is a 95% confidence interval.</p>",
    ]
    for name, result in results.items():
        parts += [
            f"<h2>{escape(name)}</h2>",
            *_table(result),
            *(f"<p>{escape(note)}</p>" for note in result.notes),
        ]
        if result.details:
            parts += _details(result.details, image_size)
            if "same_pairs" in result.summary and result.details.doubtful is None:
                parts.append(f"<p>Labels are not checked: that needs a rank-1 accuracy of {LEAST_RANK1}.</p>")
        if result.failed_searches:
            parts += _searches(result.failed_searches, image_size)
    return "\n".join(parts)


def _table(result: Result) -> Iterator[str]:
    shown = {name: f"{value} ({reach})" if reach else value for name, value, reach in result.shown()}
    for rate, threshold, headings in _BY_FAR:
        if fars := [key.removeprefix(rate) for key in shown if key.startswith(rate)]:
            yield "<table><tr><th>{}<th>{}<th>{}".format(*headings)
            for far in fars:
                yield f"<tr><td>{far}<td>{shown.pop(rate + far)}<td>{shown.pop(threshold + far)}"
            yield "</table>"
    yield "<table>"
    yield from (f"<tr><th>{escape(_in_words(key))}<td>{value}" for key, value in shown.items())
    yield "</table>"


def _in_words(key: str) -> str:
    return f"Rank-{key.removeprefix('rank')} accuracy" if key.startswith("rank") else _NAMES[key]


def _details(details: Details, image_size: Size) -> Iterator[str]:
    for kind, figure in figures(details):
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png")
        text = "The ROC curve" if kind == "roc" else "Histograms of the pairs' cosines"
        yield pages.picture(buffer, "png", text, "plot")
    if not details.images or not details.threshold:
        return
    far, threshold = details.threshold
    at = f"the threshold of {threshold:.3f} (FAR {far:g})"
    sections: list[tuple[str, str, Sequence[Pair]]] = [
        (
            "Worst false accepts",
            f"Pairs of different identities whose cosine is above {at}.",
            [p for p in details.nearest_impostors if p[2] > threshold],
        ),
        (
            "Worst false rejects",
            f"Pairs of the same identity whose cosine is not above {at}.",
            [p for p in details.farthest_twins if p[2] <= threshold],
        ),
    ]
    if details.doubtful is not None:
        meaning = "The left image matches none of its own class, and most of the right image's class."
        sections.append(("Labels to check", meaning, details.doubtful))
    for title, meaning, pairs in sections:
        yield f"<h3>{title}</h3><p>{meaning}{'' if pairs else ' There are none.'}</p>"
        yield f'<div class="pairs">{"".join(_pairs(details.images, pairs, image_size))}</div>'


def _pairs(images: ImageSource, pairs: Sequence[Pair], image_size: Size) -> Iterator[str]:
    for *indices, cosine in pairs:
        names = [images.describe(int(index)) for index in indices]
        yield "<figure>"
        yield from pages.thumbnails(images, indices, _thumbnail_size(image_size))
        ends = "<br>".join(escape("/".join(name.split("/")[-2:])) for name in names)
        yield f"<figcaption><b>cosine {cosine:.3f}</b><br>{ends}</figcaption></figure>"


def _searches(searches: FailedSearches, image_size: Size) -> Iterator[str]:
    yield "<h3>Failed searches</h3>"
    yield f"<p>The first match is wrong for {searches.failed:,} of {searches.searched:,} probes."
    if searches.worst:
        yield "These are the worst, one for each identity. A row has the probe, its first matches, and its "
        yield "nearest right match."
    yield "</p>"
    size = _thumbnail_size(image_size)
    for search in searches.worst:
        (probe,) = pages.thumbnails(searches.probe_images, [search.probe], size)
        yield f'<div class="search"><figure class="probe">{probe}'
        yield f"<figcaption><b>Probe</b> of {escape(search.name)}</figcaption></figure>"
        pictures = pages.thumbnails(searches.gallery_images, (each.image for each in search.found), size)
        for found, picture in zip(search.found, pictures, strict=True):
            verdict = "right" if found.is_right else "wrong"
            yield f'<figure class="{verdict}">{picture}<figcaption><b>{found.place:,}. {verdict}</b>, '
            yield f"{found.cosine:.3f}<br>{escape(found.name)}</figcaption></figure>"
        yield "</div>"


def _thumbnail_size(image_size: Size) -> tuple[int, int]:
    longest = max(sides(image_size))
    height, width = (max(side * _THUMBNAIL // longest, 1) for side in sides(image_size))
    return height, width
