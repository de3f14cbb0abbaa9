"""A run's output folder, which is never overwritten or shared, and the recipe that repeats the run."""

import fcntl
import os
import re
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from plsc.checkpoint.folder import newest_first
from plsc.convert.hub.files import is_on_the_hub
from plsc.data import Dataset
from plsc.errors import UserError
from plsc.own_code import UNNAMED, is_found_by_name
from plsc.settings import Settings
from plsc.settings.schema import FUNCTION_SETTINGS
from plsc.settings.values import are_plain
from plsc.training.reporting.metrics import METRICS

LOCK = "run.lock"
_RECIPE = "settings.yaml"
_HELD_OUT = "held_out.txt"

_HOLDER = re.compile(rb"(process \d+ on .*)?")
_locks: set[int] = set()


def refuse_overwriting(output: Path, resumes: bool) -> None:
    metrics = output / METRICS
    holds_a_run = newest_first(output) or (os.path.isfile(metrics) and metrics.stat().st_size > 0)
    if holds_a_run and not resumes:
        raise UserError(
            f"output {output} already holds a run: continue it with --resume True, or choose another --output"
        )
    if (output / LOCK).is_file() and not _HOLDER.fullmatch((output / LOCK).read_bytes()):
        raise UserError(f"{output / LOCK} exists, and no run wrote it: choose another --output")
    if not newest_first(output) and not os.path.lexists(output / LOCK):
        for file in (output / name for name in (_RECIPE, _HELD_OUT, METRICS, "best")):
            if os.path.lexists(file):
                raise UserError(f"{file} exists, and no run wrote it: choose another --output")


@contextmanager
def claim(output: Path) -> Iterator[None]:
    """Hold `output` for this run. The system lets go of it when the process ends, however it ends."""
    if output.exists() and not output.is_dir():
        raise UserError(f"output {output} is a file: give a folder")
    try:
        output.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(output / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise UserError(f"cannot write to output {output}: {error.strerror}") from error
    _locks.add(descriptor)
    try:
        _lock(descriptor, output)
        yield
    finally:
        if descriptor in _locks:
            _locks.remove(descriptor)
            os.close(descriptor)


def _lock(descriptor: int, output: Path) -> None:
    try:
        # A `lockf` belongs to the process: its threads would share it, and reading the file would end it.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    except (BlockingIOError, PermissionError):
        holder = os.pread(descriptor, 200, 0).decode(errors="replace") or "another process"
        raise UserError(
            f"output {output} is in use by a running job ({holder}): stop it, or choose another --output"
        ) from None
    except OSError as error:
        raise UserError(f"cannot lock output {output}: {error.strerror}") from error


def _leave_the_locks_to_the_parent() -> None:
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_leave_the_locks_to_the_parent)


def absolute_paths(settings: Settings, *others: str) -> dict[str, Any]:
    """The absolute paths of the run's inputs, and of the settings named in `others`."""
    paths: dict[str, Any] = {}
    for name in ("data_dir", "val_dir"):
        paths[name] = list(map(os.path.abspath, getattr(settings, name)))
    for name in ("pretrained", "teacher", "merge_classes", "checkpoint_dir", *others):
        path = getattr(settings, name)
        if path and not is_on_the_hub(Path(path)):
            paths[name] = os.path.abspath(path)
    return paths


def recorded(settings: Settings) -> dict[str, Any]:
    """The settings as a checkpoint keeps them, to be read from any working folder."""
    return settings.model_dump(mode="json") | absolute_paths(settings)


def describe_run(settings: Settings, dataset: Dataset, targets: Collection[str]) -> None:
    """`targets` are the validation sets that were found."""
    recipe = recorded(settings)
    if settings.do_validation_while_train:
        recipe["val_targets"] = [name for name in settings.val_targets if name in targets]
    val_dir = settings.val_dir or settings.data_dir
    recipe["label_file"] = [_from_anywhere(each, settings.data_dir) for each in recipe["label_file"]]
    recipe["val_targets"] = [_from_anywhere(each, val_dir) for each in recipe["val_targets"]]
    for name in FUNCTION_SETTINGS:
        lacks_arguments = name == "backbone" and not are_plain(settings.backbone_args)
        if lacks_arguments or not is_found_by_name(getattr(settings, name)):
            recipe[name] += UNNAMED
    if not isinstance(settings.on_log, str):  # It changes no result, and its name would not find it again.
        del recipe["on_log"]
    output = settings.output_folder
    (output / _RECIPE).write_text(yaml.safe_dump(recipe, sort_keys=False))
    if held := dataset.held_out:
        names = (held.class_names[class_id] for class_id in held.class_ids.tolist())
        (output / _HELD_OUT).write_text("".join(f"{name}\n" for name in names), encoding="utf-8")


def _from_anywhere(name: str, folders: list[str]) -> str:
    """A name that finds the file from any working folder. It is looked for in `folders` first."""
    is_inside = any(os.path.exists(os.path.join(folder, name)) for folder in folders)
    return os.path.abspath(name) if os.path.exists(name) and not is_inside else name
