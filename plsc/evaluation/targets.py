"""From a name in `val_targets` to the protocol that scores it."""

from pathlib import Path

from plsc.data import Hints, PairSet
from plsc.data.checking import TrainingImages, checked
from plsc.data.formats.generated import GENERATED
from plsc.data.validation_sets import Search, folders_of, open_validation_set
from plsc.errors import UserError
from plsc.evaluation.all_pairs import AllPairsTarget
from plsc.evaluation.identification import IdentificationTarget
from plsc.evaluation.ijb import IjbTarget
from plsc.evaluation.protocol import Target
from plsc.evaluation.verification import PairTarget
from plsc.settings.values import PathNames


def open_target(
    data_dir: PathNames | None, name: str, hints: Hints = Hints(), training: TrainingImages | None = None
) -> Target:
    """The set `name` in `data_dir` (one folder or several), with its lists read and checked."""
    prefix = name.lower().replace("-", "")
    if prefix in ("ijbb", "ijbc"):
        return _open_ijb(folders_of(data_dir), name, prefix)
    found = open_validation_set(data_dir, name, hints)
    found = checked(found, name, None if name == GENERATED else training)
    if isinstance(found, Search):
        return IdentificationTarget(found.gallery, found.probe, found.are_cameras_real)
    return PairTarget(found) if isinstance(found, PairSet) else AllPairsTarget(found)


def _open_ijb(folders: list[Path], name: str, prefix: str) -> Target:
    for folder in folders:
        for root in (folder, folder / name, folder / prefix.upper(), folder / prefix):
            if any(root.glob(f"meta/{prefix}_*.txt")):
                return IjbTarget(root, prefix)
    raise UserError(
        f"val_targets: no {name} in {', '.join(map(str, folders)) or 'data_dir (not set)'}; "
        f"expected loose_crop/ and meta/{prefix}_*.txt there or in its folder {prefix.upper()}"
    )
