"""Stanford Online Products. The folders are categories, and a list's `class_id` is the product."""

from collections.abc import Iterator
from pathlib import Path

from plsc.data.layouts.layout import Layout, Part, line_of, records
from plsc.data.rows import Row

_HEADER = ["image_id", "class_id", "super_class_id", "path"]


def _read(root: Path, part: Path) -> Iterator[Row]:
    skipped = 1 if line_of(part, 0) == _HEADER else 0
    for _, product, _, path in records(part, len(_HEADER), skipped):
        yield Row(path, product)


SOP = Layout(
    ("sop",),
    [Part(["Ebay_train.txt"], "train"), Part(["Ebay_test.txt"], "test")],
    lambda part: line_of(part, 0) == _HEADER,
    _read,
)
