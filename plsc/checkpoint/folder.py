"""The checkpoints in a run's output folder. A rename is all that makes one appear or disappear."""

import re
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from plsc.checkpoint.files import sync_folder
from plsc.checkpoint.manifest import MANIFEST, Manifest
from plsc.errors import UserError

_PUBLISHED = re.compile(r"step-(\d+)")
_UNPUBLISHED = ".partial-"


def step_of(path: Path) -> int | None:
    match = _PUBLISHED.fullmatch(path.name)
    return int(match[1]) if match else None


def newest_first(output: Path) -> list[Path]:
    steps = {path: step for path in output.glob("step-*") if (step := step_of(path)) is not None}
    return sorted((path for path in steps if path.is_dir()), key=steps.__getitem__, reverse=True)


def unpublished_name() -> str:
    # Never the same twice: a rank left over from a killed job may still be writing to its own.
    return f"{_UNPUBLISHED}{uuid.uuid4().hex}"


def publish(staged: Path, step: int) -> Path:
    sync_folder(staged)
    published = staged.rename(staged.with_name(f"step-{step:08d}"))
    sync_folder(published.parent)
    return published


def best(output: Path) -> tuple[Path, dict[str, float]] | None:
    """The latest checkpoint whose scores cannot be told from the highest, and those scores."""
    scored = _scored(output)
    floor = _floor(scored)
    return next(((path, each.scores) for path, each in scored if sum(each.scores.values()) >= floor), None)


def score_floor(output: Path, names: Iterable[str]) -> float:
    """What the scores on these sets must add up to, for a new checkpoint to become the best."""
    return _floor([entry for entry in _scored(output) if entry[1].scores.keys() == set(names)])


def _scored(output: Path) -> list[tuple[Path, Manifest]]:
    scored = []
    for path in newest_first(output):
        with suppress(UserError):
            if (manifest := Manifest.read(path)).scores:
                scored.append((path, manifest))
    # Scores from before a change of val_targets do not compare with those after it.
    return [entry for entry in scored if entry[1].scores.keys() == scored[0][1].scores.keys()]


def _floor(scored: list[tuple[Path, Manifest]]) -> float:
    floors = (
        sum(each.scores.values()) if each.score_floor is None else each.score_floor for _, each in scored
    )
    return max(floors, default=0.0)


def tidy(output: Path, keep_last: int | None = None) -> None:
    """Point `best` at the best checkpoint, then delete what is neither that nor among the last few."""
    best_path, _ = best(output) or (None, None)
    if best_path:
        _drop_copied_link(output / "best")
        # Object stores and FAT mounts have no links. The checkpoint is kept all the same.
        with suppress(OSError):
            link = output / unpublished_name()
            link.symlink_to(best_path.name)
            link.replace(output / "best")
    for path in newest_first(output)[keep_last:] if keep_last else ():
        if path != best_path:
            path.rename(output / unpublished_name())
    for path in output.glob(f"{_UNPUBLISHED}*"):
        if path.is_symlink():
            path.unlink()
        else:
            shutil.rmtree(path, ignore_errors=True)


def _drop_copied_link(link: Path) -> None:
    """Copying a run can turn `best` into a folder. It is kept aside unless a step has the same."""
    if link.is_symlink() or not link.is_dir():
        return
    manifests = [path / MANIFEST for path in (link, *newest_first(link.parent))]
    own, *others = (path.read_bytes() if path.is_file() else None for path in manifests)
    link.rename(
        link.with_name(unpublished_name() if own and own in others else f"former-best-{uuid.uuid4().hex[:6]}")
    )


def set_aside(damaged: Path) -> None:
    """Keep a damaged checkpoint, under a name that resuming and pruning pass over."""
    damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{uuid.uuid4().hex[:6]}"))
