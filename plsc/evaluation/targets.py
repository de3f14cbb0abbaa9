"""From a name in `val_targets` to the kind of set that it is."""

import os
from pathlib import Path

from plsc.data import Hints, open_dataset, open_pairs
from plsc.data.formats.generated import GENERATED
from plsc.data.formats.pairs import find_pairs, folders_of
from plsc.data.opening import SET_SUFFIXES
from plsc.declarations.values import PathNames, as_paths
from plsc.errors import UserError
from plsc.evaluation.all_pairs import AllPairsTarget
from plsc.evaluation.identification import IdentificationTarget
from plsc.evaluation.ijb import IjbTarget
from plsc.evaluation.protocol import Target
from plsc.evaluation.verification import PairTarget

_GALLERY_AND_PROBE = (("gallery", "probe"), ("gallery", "query"), ("bounding_box_test", "query"))


def open_target(data_dir: PathNames | None, name: str, hints: Hints = Hints()) -> Target:
    """The set `name` in `data_dir` (one folder or several), with its lists read and checked."""
    folders = folders_of(data_dir)
    if (prefix := name.lower().replace("-", "")) in ("ijbb", "ijbc"):
        return _open_ijb(folders, name, prefix)
    named = [*(folder / name for folder in folders), *as_paths(name)]
    places = list(filter(os.path.isdir, named))
    places = places or [folder for folder in folders if folder.is_dir() and folder.resolve().name == name]
    for place in places:
        for names in _GALLERY_AND_PROBE:
            gallery, probe = (_labelled_set(place / part) for part in names)
            if gallery and probe:
                return IdentificationTarget(*(open_dataset(each, hints=hints) for each in (gallery, probe)))
        for gallery_name, probe_name in _GALLERY_AND_PROBE:
            if _labelled_set(place / gallery_name):
                raise UserError(
                    f"val_targets: {place} has a gallery but no `{probe_name}` folder or {probe_name}.txt"
                )
    places += filter(None, map(_labelled_set, named))
    if places and name != GENERATED and not find_pairs(data_dir, name):
        return AllPairsTarget(open_dataset(places[0], hints=hints))
    return PairTarget(open_pairs(data_dir, name, hints.label_column))


def _open_ijb(folders: list[Path], name: str, prefix: str) -> Target:
    for folder in folders:
        for root in (folder, folder / name, folder / prefix.upper(), folder / prefix):
            if any(root.glob(f"meta/{prefix}_*.txt")):
                return IjbTarget(root, prefix)
    raise UserError(
        f"val_targets: no {name} in {', '.join(map(str, folders)) or 'data_dir (not set)'}; "
        f"expected loose_crop/ and meta/{prefix}_*.txt there or in its folder {prefix.upper()}"
    )


def _labelled_set(stem: Path) -> Path | None:
    return next((Path(path) for end in (*SET_SUFFIXES, "") if os.path.exists(path := f"{stem}{end}")), None)
