"""Market-1501, DukeMTMC-reID and VeRi-776, in which 0002_c1s1_000451_03.jpg is identity 2 in camera 1."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from plsc.data.cameras import MARKET_NAME
from plsc.data.formats.folders import Tree
from plsc.data.layouts.layout import Layout, Part, line_of, records
from plsc.data.rows import Row
from plsc.errors import UserError

TRAINING_FOLDER = "bounding_box_train"


def _is_signature(part: Path) -> bool:
    if part.is_file():
        return _folder_of(part).is_dir() and any(map(MARKET_NAME.match, line_of(part, 0)))
    with os.scandir(part) as entries:
        return any(MARKET_NAME.match(entry.name) for entry in entries)


def _is_markets_signature(part: Path) -> bool:
    """Other sets have a folder `query` too."""
    return part.name != "query" and _is_signature(part)


def _folder_of(names: Path) -> Path:
    """VeRi's name_train.txt lists image_train."""
    return names.with_name(names.stem.replace("name_", "image_"))


def _read(root: Path, part: Path) -> Iterator[Row]:
    folder = part if part.is_dir() else _folder_of(part)
    paths: Iterable[str] = Tree(part).paths() if part.is_dir() else (name for (name,) in records(part, 1))
    for path in paths:
        name = MARKET_NAME.match(os.path.basename(path))
        if not name:
            raise UserError(f"{folder / path} is not named IDENTITY_cCAMERA..., as the other images are")
        yield Row(f"{folder.name}/{path}", name[1], camera=name[2])


MARKET = Layout(
    ("market1501", "dukemtmc"),
    [Part([TRAINING_FOLDER], "train"), Part(["query"], "query"), Part(["bounding_box_test"], "gallery")],
    _is_markets_signature,
    _read,
    has_camera_names=True,
)
VERI = Layout(
    ("veri",),
    [
        Part(["name_train.txt", "image_train"], "train"),
        Part(["name_query.txt", "image_query"], "query"),
        Part(["name_test.txt", "image_test"], "gallery"),
    ],
    _is_signature,
    _read,
    has_camera_names=True,
)
