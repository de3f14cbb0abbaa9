"""MSMT17. Its lists have a path and a person, and the third part of a file's name is the camera.

The authors' training set is list_train.txt with list_val.txt, which divide the same people's images.
"""

from collections.abc import Iterator
from pathlib import Path

from plsc.data.cameras import MSMT_NAME, known_name
from plsc.data.layouts.layout import Layout, Part, line_of, records
from plsc.data.rows import Row
from plsc.errors import UserError


def _is_of_training(part: Path) -> bool:
    return part.stem.endswith(("train", "val"))


def _folder(part: Path) -> str:
    """The second version has its faces masked."""
    name = "train" if _is_of_training(part) else "test"
    return f"mask_{name}_v2" if not part.with_name(name).is_dir() else name


def _is_signature(part: Path) -> bool:
    cells = line_of(part, 0)
    return (
        len(cells) == 2
        and bool(MSMT_NAME.search(cells[0]))
        and (part.parent / _folder(part) / cells[0]).exists()
    )


def _read(root: Path, part: Path) -> Iterator[Row]:
    folder = _folder(part)
    # The people of both sides are numbered from 0.
    side = "" if _is_of_training(part) else "test_"
    for path, person in records(part, 2):
        name = known_name(path)
        if not name:
            raise UserError(f"{part}: {path[:100]!r} does not have MSMT17's camera in its name")
        yield Row(f"{folder}/{path}", side + person, camera=name[2])


MSMT17 = Layout(
    ("msmt17",),
    [
        Part(["list_train.txt", "train.txt"], "train"),
        Part(["list_val.txt", "val.txt"], "train"),
        Part(["list_query.txt", "query.txt"], "query"),
        Part(["list_gallery.txt", "gallery.txt"], "gallery"),
    ],
    _is_signature,
    _read,
    has_camera_names=True,
)
