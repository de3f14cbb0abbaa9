"""What a set holds, in figures and as a picture."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from plsc.data.dataset import StoredDataset
from plsc.data.images.decoding import BrokenImage
from plsc.data.images.sources import ImageSource
from plsc.data.pairs import PairSet
from plsc.drafts import replacing
from plsc.errors import UserError
from plsc.progress import progress

_LISTED_SIZES = 8
_SHEET_ROWS = 16
_SHEET_COLUMNS = 10
_SHEET_CELL = 80

Report = dict[str, Any]


def inspect_dataset(dataset: StoredDataset, sample: int | None) -> Report:
    counts = np.diff(dataset.class_ends, prepend=0)
    report: Report = {}
    if dataset.layout:
        report["layout"] = dataset.layout
    report["images"] = len(dataset)
    report["classes"] = len(counts)
    if dataset.cameras is not None:
        report["cameras"] = len(np.unique(dataset.cameras))
    report["images_per_class"] = {
        "min": int(counts.min()),
        "median": float(np.median(counts)),
        "max": int(counts.max()),
    }
    report["left_out"] = dataset.left_out
    return report | _check_images(dataset.images, sample)


def inspect_pairs(pair_set: PairSet, sample: int | None) -> Report:
    return {
        "images": pair_set.pairs.size,
        "distinct_images": len(pair_set.images),
        "pairs": len(pair_set.same),
        "same_pairs": int(pair_set.same.sum()),
        "folds": pair_set.folds,
        **_check_images(pair_set.images, sample),
    }


def write_contact_sheet(source: StoredDataset | PairSet, path: Path) -> None:
    """A row for each of some classes, or some pairs side by side. A broken image is a red square."""
    rows = list(_sheet_rows(source))
    sheet = Image.new("RGB", (max(map(len, rows)) * _SHEET_CELL, len(rows) * _SHEET_CELL), "grey")
    for top, indices in enumerate(rows):
        cells = np.empty((len(indices), _SHEET_CELL - 2, _SHEET_CELL - 2, 3), np.uint8)
        cells[list(source.images.fill(indices, cells))] = (255, 0, 0)
        for left, cell in enumerate(cells):
            sheet.paste(Image.fromarray(cell), (left * _SHEET_CELL + 1, top * _SHEET_CELL + 1))
    try:
        with replacing(path) as draft:
            sheet.save(draft)
    except KeyError:
        raise UserError(f"contact_sheet {path}: {path.suffix} files cannot be written; use .png") from None
    except (OSError, ValueError) as error:
        raise UserError(f"contact_sheet {path}: {error}") from None


def is_contact_sheet(path: Path) -> bool:
    """It is known by its size and its grey grid, which every format keeps. JPEG blurs the grid a little."""
    try:
        with Image.open(path) as image:
            columns, spare_width = divmod(image.width, _SHEET_CELL)
            rows, spare_height = divmod(image.height, _SHEET_CELL)
            if spare_width or spare_height or columns > _SHEET_COLUMNS or rows > _SHEET_ROWS:
                return False
            distances = np.abs(np.asarray(image.convert("L"), int) - 128)
    except Image.UnidentifiedImageError:
        return False
    grid = np.append(distances[::_SHEET_CELL], distances[:, ::_SHEET_CELL])
    return bool(grid.mean() < min(8, distances.mean() / 2))


def _sheet_rows(source: StoredDataset | PairSet) -> Iterator[np.ndarray]:
    if isinstance(source, PairSet):
        shown = source.pairs[list(_spread(len(source.pairs), _SHEET_ROWS * _SHEET_COLUMNS // 2))].ravel()
        yield from np.split(shown, range(_SHEET_COLUMNS, len(shown), _SHEET_COLUMNS))
        return
    for row in _spread(len(source.class_ends), _SHEET_ROWS):
        start = source.class_ends[row - 1] if row else 0
        yield np.arange(start, min(start + _SHEET_COLUMNS, source.class_ends[row]))


def _check_images(images: ImageSource, sample: int | None) -> Report:
    checked = min(sample or len(images), len(images))
    sizes: Counter[tuple[int, ...]] = Counter()
    broken = []
    for index in progress(_spread(len(images), checked), "Checking", "images", checked):
        try:
            sizes[images.read_checked(index)[1]] += 1
        except BrokenImage as error:
            broken.append(str(error))
    listed = {f"{width}x{height}": count for (height, width, _), count in sizes.most_common(_LISTED_SIZES)}
    if len(sizes) > _LISTED_SIZES:
        listed["other"] = sizes.total() - sum(listed.values())
    return {"checked": checked, "sizes": listed, "broken": len(broken), "broken_images": broken}


def _spread(total: int, wanted: int) -> Iterator[int]:
    count = min(total, wanted)
    return (total * number // count for number in range(count))
