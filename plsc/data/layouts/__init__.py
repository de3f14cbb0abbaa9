"""Public sets, each read as its authors define it. One is taken by its name, or by its signature."""

from dataclasses import dataclass
from pathlib import Path

from plsc.data.dataset import StoredDataset
from plsc.data.formats.folders import files_of
from plsc.data.hints import Ambiguous, Hints
from plsc.data.layouts import (
    calfw,
    cars196,
    cfp,
    cub200,
    imagefolder,
    inshop,
    market,
    msmt17,
    oml,
    sop,
    vehicleid,
)
from plsc.data.layouts.layout import Layout
from plsc.data.rows import Rows
from plsc.errors import UserError

_LAYOUTS = (
    market.MARKET,
    market.VERI,
    msmt17.MSMT17,
    vehicleid.VEHICLEID,
    cub200.CUB200,
    cars196.CARS196,
    cars196.CARS196_DEVKIT,
    sop.SOP,
    inshop.INSHOP,
    oml.OML,
    cfp.CFP,
    imagefolder.IMAGEFOLDER,
)
_PLAIN = ("folders", "shards")
NAMES = (*dict.fromkeys(name for layout in _LAYOUTS for name in layout.names), *calfw.NAMES, *_PLAIN)
WITH_CAMERA_NAMES = tuple(name for layout in _LAYOUTS if layout.has_camera_names for name in layout.names)


@dataclass(frozen=True)
class PublicSet:
    layout: Layout
    root: Path
    parts: dict[Path, str]  # with the split of each

    def dataset(self, hints: Hints) -> StoredDataset:
        rows = Rows(self.root)
        rows.known_splits = set(self.parts.values())
        rows.are_names = self.layout.has_camera_names
        for part, split in self.parts.items():
            for row in self.layout.read(self.root, part):
                rows.add(row._replace(split=row.split or split))
        dataset = files_of(rows, self.root, hints)
        dataset.layout = " or ".join(self.layout.names)
        some = range(0, len(dataset), len(dataset) // 20 + 1)
        if not any(Path(dataset.images.path(index)).exists() for index in some):
            raise UserError(f"{dataset.describe(0)} does not exist, where the layout {dataset.layout} has it")
        return dataset


def find(root: Path, lists: list[Path], hints: Hints) -> PublicSet | None:
    """The set in the folder `root`, or the part of it that `lists` are."""
    if hints.layout and hints.layout not in NAMES:
        raise UserError(f"layout is {hints.layout!r}, but must be one of {', '.join(NAMES)}")
    declared = [layout for layout in _LAYOUTS if hints.layout in layout.names]
    for layout in declared:
        if found := _parts_of(layout, root, lists):
            return found
    if declared and not hints.is_in_training and hints.layout not in WITH_CAMERA_NAMES:
        if lists:
            return PublicSet(declared[0], root, dict.fromkeys(lists, ""))
        raise UserError(f"layout is {hints.layout}, but {root} has no {declared[0].parts[0].paths[0]}")
    is_described = hints.layout or hints.label_column or hints.class_depth or hints.split_column
    if not hints.asks or (is_described and not hints.is_in_training):
        return None
    for layout in _LAYOUTS:
        found = _parts_of(layout, root, lists)
        if not found:
            continue
        for part in found.parts:
            if part.is_file() and not part.stat().st_size:
                raise Ambiguous(f"{part} is empty. Restore it, or give --layout folders to do without it")
        if any(map(layout.is_signature, found.parts)):
            return found
    return None


def _parts_of(layout: Layout, root: Path, lists: list[Path]) -> PublicSet | None:
    if not lists:
        parts = {}
        for part in layout.parts:
            place = next((root / path for path in part.paths if (root / path).exists()), None)
            if place:
                parts[place] = part.split
        return PublicSet(layout, root, parts) if parts else None
    # A list that is given by itself may lie in a folder of the set.
    tops = [root, root.parent] if root == lists[0].parent else [root]
    for top in tops:
        known = {top / path: part.split for part in layout.parts for path in part.paths}
        is_nested = top == root and any(f"{root.name}/{lists[0].name}" in part.paths for part in layout.parts)
        if set(lists) <= known.keys() and not is_nested:
            return PublicSet(layout, top, {file: known[file] for file in lists})
    return None
