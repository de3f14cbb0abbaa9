"""Classes that are probably the same identity: their mean embeddings, and a page to check them by."""

import re
from collections.abc import Iterator
from dataclasses import replace
from html import escape, unescape
from pathlib import Path

import numpy as np

from plsc.data import Dataset, merging
from plsc.evaluation import Embedder, Options, embed_all, pages
from plsc.evaluation.embedding import ForgivingImages, unit_rows
from plsc.evaluation.spreadsheet import written_rows
from plsc.progress import progress

COLUMNS = (*merging.COLUMNS, "cosine")
_TITLE = "Duplicate identities"
IMAGES_A_CLASS = 32
SHOWN_PAIRS = 1000
_CLASSES_AT_ONCE = 512
_SHOWN_IMAGES = 3
_THUMBNAIL = 80


def class_means(dataset: Dataset, embedder: Embedder, options: Options) -> tuple[np.ndarray, list[str]]:
    """Unit rows, zero for a class without a readable image, and what was broken. Call it on every rank."""
    images = options.seen(dataset.images, embedder)
    options = replace(options, landmarks=None)
    means = np.zeros((dataset.num_classes, embedder.embedding_size), np.float32)
    broken = []
    for start in progress(range(0, len(means), _CLASSES_AT_ONCE), "Embedding", "groups of classes"):
        own = means[start : start + _CLASSES_AT_ONCE]
        indices = dataset.some_images_of(start + np.arange(len(own)), IMAGES_A_CLASS)
        chosen = ForgivingImages(images, indices)
        rows = embed_all(embedder, chosen, options)
        for row, problem in chosen.problems().items():
            rows[row] = 0
            broken.append(f"{chosen.describe(row)}: {problem}")
        np.add.at(own, dataset.labels_of(indices) - start, rows)
        own[:] = unit_rows(own)
    return means, broken


def page(dataset: Dataset, pairs: np.ndarray, cosines: np.ndarray) -> str:
    shown = f"The first {SHOWN_PAIRS:,} are shown. " if len(pairs) > SHOWN_PAIRS else ""
    parts = [
        pages.head(_TITLE),
        f"<p>{len(pairs):,} pair(s) of classes, nearest first. {shown}Delete the rows of the CSV file "
        "whose two classes are not one identity.</p><table><tr><th>Row<th>Cosine<th>First<th>Second",
    ]
    for row, (pair, cosine) in enumerate(zip(pairs[:SHOWN_PAIRS].tolist(), cosines, strict=False), 2):
        cells = (
            f"<td>{escape(dataset.class_names[each])}<br>{''.join(_pictures(dataset, each))}" for each in pair
        )
        parts.append(f"<tr><td>{row}<td>{cosine:.3f}{''.join(cells)}")
    return "\n".join([*parts, "</table>"])


def is_page(file: Path) -> bool:
    return pages.is_page(file, _TITLE)


def is_unedited_table(file: Path) -> bool:
    """Whether it still lists what the page beside it does. Deleted rows are somebody's work."""
    beside = file.with_suffix(".html")
    try:
        names = [str(name) for row in written_rows(file, COLUMNS) for name in row[:2]]
        text = beside.read_bytes().decode()
    except (ValueError, FileNotFoundError):
        return False
    shown = [unescape(name).lstrip("'") for name in re.findall("<td>([^<]*)<br>", text)]
    listed = [name.lstrip("'") for name in names[: 2 * SHOWN_PAIRS]]
    return f"<p>{len(names) // 2:,} pair(s)" in text and all(names) and listed == shown


def _pictures(dataset: Dataset, class_id: int) -> Iterator[str]:
    indices = dataset.some_images_of(np.array([class_id]), _SHOWN_IMAGES)
    return pages.thumbnails(ForgivingImages(dataset.images, indices), range(len(indices)), _THUMBNAIL)
