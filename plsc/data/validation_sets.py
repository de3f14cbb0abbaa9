"""From a name in `val_targets` to the images that are scored."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from plsc.data import splits
from plsc.data.dataset import StoredDataset
from plsc.data.formats.generated import GENERATED, GeneratedImages
from plsc.data.formats.pair_files import is_pair_list, read_bin, read_pair_list
from plsc.data.formats.text_table import LIST_SUFFIXES
from plsc.data.hints import Hints, Use
from plsc.data.layouts.calfw import is_calfw, read_calfw
from plsc.data.layouts.lfw import is_lfw, read_lfw
from plsc.data.opening import open_one, reporting_files
from plsc.data.pairs import PairSet
from plsc.data.recognising import SET_SUFFIXES, public_set
from plsc.data.rows import GALLERY, QUERY
from plsc.errors import UserError
from plsc.importing import require_extra
from plsc.settings.values import PathNames, as_paths

_GALLERY_AND_PROBE = (("gallery", "probe"), ("gallery", "query"), ("bounding_box_test", "query"))
_TABLE_SUFFIXES = (".parquet", ".arrow")
_GENERATED_IDENTITIES = 600


@dataclass(frozen=True)
class Search:
    gallery: StoredDataset
    probe: StoredDataset
    # An image that is in both must not find itself, so each has a camera of its own.
    are_cameras_real: bool = True


ValidationSet = PairSet | StoredDataset | Search


class NoSuchSet(UserError):
    """There is no file for a validation set, as opposed to a bad one."""


def folders_of(data_dir: PathNames | None) -> list[Path]:
    return [folder.parent if folder.is_file() else folder for folder in as_paths(data_dir)]


def open_validation_set(data_dir: PathNames | None, name: str, hints: Hints = Hints()) -> ValidationSet:
    """The set `name` in `data_dir` (one folder or several), or the file or folder that `name` is."""
    if name == GENERATED:
        return _generated_pairs()
    hints = replace(hints, use=Use.VALIDATION)
    folders = folders_of(data_dir)
    named = [*(folder / name for folder in folders), *as_paths(name)]
    places = list(filter(os.path.isdir, named))
    places = places or [folder for folder in folders if folder.is_dir() and folder.resolve().name == name]
    with reporting_files():
        for place in places:
            if found := _divided_set(Path(os.path.abspath(place)), folders, hints):
                return found
        if pairs := _find_pairs(folders, name, hints):
            return read_pairs(pairs, name, folders, hints)
        labelled = next(filter(None, [*places, *map(_labelled_set, named)]), None)
        if labelled:
            return _by_roles(open_one(labelled, hints, roots=_roots(labelled, folders, hints)))
    where = ", ".join(map(str, folders)) or "data_dir, which is not set"
    raise NoSuchSet(
        f"val_targets: no verification set {name!r} in {where}; "
        f"expected {name}.bin, {name}.txt, {name}/pairs.txt, or a folder {name} of classes"
    )


def _divided_set(place: Path, folders: list[Path], hints: Hints) -> ValidationSet | None:
    """A public set, or a folder with a gallery and probes."""
    if public := public_set(place, [], hints):
        pairs = public.layout.pairs
        return pairs(place, hints) if pairs else _by_roles(open_one(place, hints))
    if hints.split:
        return None
    for names in _GALLERY_AND_PROBE:
        gallery, probe = (_labelled_set(place / part) for part in names)
        if gallery and probe:
            return Search(
                open_one(gallery, hints, roots=_roots(gallery, folders, hints)),
                open_one(probe, hints, roots=_roots(probe, folders, hints)),
            )
    for gallery_name, probe_name in _GALLERY_AND_PROBE:
        if _labelled_set(place / gallery_name):
            raise UserError(
                f"val_targets: {place} has a gallery but no `{probe_name}` folder or {probe_name}.txt"
            )
    return None


def _by_roles(dataset: StoredDataset) -> StoredDataset | Search:
    """With cameras and no roles, every image is searched for among those of the other cameras."""
    if dataset.roles is None:
        return dataset if dataset.cameras is None else Search(dataset, dataset)
    are_cameras_real = dataset.cameras is not None or not (dataset.roles == GALLERY | QUERY).any()
    if not are_cameras_real:
        dataset.cameras = np.arange(len(dataset))
    gallery, probe = (np.flatnonzero(dataset.roles & role) for role in (GALLERY, QUERY))
    return Search(dataset.part(gallery), dataset.part(probe), are_cameras_real)


def _labelled_set(stem: Path) -> Path | None:
    for ending in (*SET_SUFFIXES, ""):
        path = f"{stem}{ending}"
        if os.path.exists(path):
            return Path(path)
    return None


def _roots(file: Path, folders: Sequence[Path], hints: Hints) -> list[Path]:
    """Where a list's paths may start. A folder that was given for a list elsewhere comes first."""
    is_inside = any(file.resolve().is_relative_to(folder.resolve()) for folder in folders)
    return [file.parent, *folders] if is_inside or hints.is_beside_training_data else [*folders, file.parent]


def _find_pairs(folders: list[Path], name: str, hints: Hints) -> Path | None:
    spellings = [f"{name}{ending}" for ending in ("", ".bin", *LIST_SUFFIXES, ".parquet", "/pairs.txt")]
    candidates = [folder / spelling for folder in folders for spelling in spellings]
    candidates += [folder / "pairs.txt" for folder in folders if name in ("lfw", folder.resolve().name)]
    candidates += [each for path in as_paths(name) for each in (path, path / "pairs.txt")]
    candidates += [folder / name / "label.txt" for folder in (*folders, Path())]  # as PLSC 2.4 keeps them
    if hints.layout == "folders" and not hints.is_in_training:
        candidates = [each for each in candidates if each.name not in ("pairs.txt", "label.txt")]
    return next((each for each in candidates if holds_pairs(each, hints)), None)


def holds_pairs(place: Path, hints: Hints) -> bool:
    # Not os.path.isfile: a folder that may not be entered is an error, and not a reason to look elsewhere.
    if len(os.fsencode(place.name)) > 255:
        return False
    if tables := _tables_in(place):
        require_extra("parquet", "pyarrow")
        from plsc.data.layouts.cvlface import is_cvlface

        return is_cvlface(tables[-1])
    suffix = place.suffix.lower()
    if suffix not in (".bin", *LIST_SUFFIXES) or not place.is_file():
        return False
    return suffix == ".bin" or is_pair_list(place) or is_lfw(place) or is_calfw(place, hints)


def read_pairs(place: Path, name: str, folders: Sequence[Path], hints: Hints) -> PairSet:
    if tables := _tables_in(place):
        from plsc.data.layouts.cvlface import read_cvlface

        return read_cvlface(tables, name, hints)
    roots = _roots(place, folders, hints)
    is_bin = place.suffix.lower() == ".bin"
    if not is_bin and is_pair_list(place):
        return read_pair_list(place, name, roots, hints)
    if not hints.is_in_training:
        splits.chosen(place, [""], hints)  # This refuses any split that the user asks for.
    if is_bin:
        return read_bin(place, name)
    return read_lfw(place, name, roots) if is_lfw(place) else read_calfw(place, name, roots)


def _tables_in(place: Path) -> list[Path]:
    """Hugging Face's `save_to_disk` writes data-*.arrow, and the hub keeps data/*.parquet."""
    if place.is_dir():
        return sorted(place.glob("data-*.arrow")) or sorted(place.glob("data/*.parquet"))
    return [place] if place.suffix.lower() in _TABLE_SUFFIXES and place.is_file() else []


def _generated_pairs() -> PairSet:
    """For each identity that training never sees, one pair with itself and one with the next."""
    images = GeneratedImages("validation", _GENERATED_IDENTITIES, images_per_class=2)
    first = np.arange(0, len(images), 2)
    pairs = np.stack([first, first + 1, first, (first + 3) % len(images)], axis=1).reshape(-1, 2)
    return PairSet(GENERATED, images, pairs, np.arange(len(pairs)) % 2 == 0)
