"""From a name in `val_targets` to the kind of set that it is."""

import os
from pathlib import Path

from plsc.data import open_dataset, open_pairs
from plsc.data.generated import GENERATED
from plsc.data.opening import Paths, as_paths
from plsc.data.pairs import find_pairs
from plsc.errors import UserError
from plsc.evaluation.all_pairs import AllPairsTarget
from plsc.evaluation.identification import IdentificationTarget
from plsc.evaluation.ijb import IjbTarget
from plsc.evaluation.protocol import Target
from plsc.evaluation.verification import PairTarget


def open_target(data_dir: Paths | None, name: str, class_depth: int | None = None) -> Target:
    """The set `name` in `data_dir` (one folder or several), with its lists read and checked."""
    folders = as_paths(data_dir)
    if (prefix := name.lower().replace("-", "")) in ("ijbb", "ijbc"):
        return _open_ijb(folders, name, prefix)
    places = [
        place for place in (*(folder / name for folder in folders), *as_paths(name)) if os.path.isdir(place)
    ]
    places = places or [folder for folder in folders if folder.is_dir() and folder.resolve().name == name]
    for place in places:
        gallery, probe = (_labelled_set(place, part) for part in ("gallery", "probe"))
        if gallery and probe:
            return IdentificationTarget(gallery, probe, class_depth)
        if gallery:
            raise UserError(f"val_targets: {place} has a gallery but no `probe` folder or probe.txt")
    if places and name != GENERATED and not find_pairs(data_dir, name):
        return AllPairsTarget(open_dataset(places[0], class_depth=class_depth))
    return PairTarget(open_pairs(data_dir, name))


def _open_ijb(folders: list[Path], name: str, prefix: str) -> Target:
    for folder in folders:
        for root in (folder, folder / name, folder / prefix.upper(), folder / prefix):
            if any(root.glob(f"meta/{prefix}_*.txt")):
                return IjbTarget(root, prefix)
    raise UserError(
        f"val_targets: no {name} in {', '.join(map(str, folders)) or 'data_dir (not set)'}; "
        f"expected loose_crop/ and meta/{prefix}_*.txt there or in its folder {prefix.upper()}"
    )


def _labelled_set(folder: Path, part: str) -> Path | None:
    return next((path for path in (folder / f"{part}.txt", folder / part) if path.exists()), None)
