"""The checkpoints in a run's output folder. A rename is all that makes one appear or disappear."""

import math
import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from plsc.checkpoint.files import sync_folder, write_synced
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


def best(output: Path, up_to: float = math.inf) -> tuple[Path, Manifest] | None:
    """The latest checkpoint whose scores cannot be told from the highest, among those `up_to` that step."""
    scored = []
    for path in newest_first(output):
        with suppress(UserError):
            manifest = Manifest.read(path)
            if manifest.scores and manifest.may_be_best and manifest.progress.step <= up_to:
                scored.append((path, manifest))
    # Scores from before a change of val_targets or best_metric do not compare with those after it.
    scored = [(path, each) for path, each in scored if each.ranked_by == scored[0][1].ranked_by]
    floor = max((each.least_sum for _, each in scored), default=0.0)
    return next(((path, each) for path, each in scored if sum(each.scores.values()) >= floor), None)


def continue_from(checkpoint: Path, step: int, output: Path) -> None:
    """Make `output` what the checkpoint's run had at that step, as far as `best` goes."""
    if checkpoint.parent.resolve() == output.resolve():
        for path in newest_first(output):
            if (step_of(path) or 0) > step:
                # A later checkpoint is damaged. Resuming and pruning skip it under this name.
                path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:6]}"))
        return
    so_far = best(checkpoint.parent, step) if step_of(checkpoint) == step else None
    if so_far is None:
        return
    best_path, best_manifest = so_far
    # The later one goes first, so that a kill between the two does not resume from the earlier.
    steps = {checkpoint: step, best_path: best_manifest.progress.step}
    for path, its_step in steps.items():
        staged = shutil.copytree(path, output / unpublished_name(), copy_function=_link_or_copy)
        publish(Path(staged), its_step)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without links.
        write_synced(Path(target), Path(source).read_bytes())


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
    if keep_last:
        for path in newest_first(output)[keep_last:]:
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
    if own and own in others:
        link.rename(link.with_name(unpublished_name()))
    else:
        link.rename(link.with_name(f"former-best-{uuid.uuid4().hex[:6]}"))
