"""`plsc.train`: a run from its settings to its end. What can be refused is, before Paddle loads."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, overload

from plsc import launcher
from plsc.checkpoint import folder
from plsc.checkpoint.agreement import on_first_rank
from plsc.data import Loader, WorkerError, index_cache
from plsc.distributed import job
from plsc.errors import Aborted, UserError
from plsc.importing import late_imports
from plsc.settings import Layers, Level, Settings
from plsc.training import output, starting_point
from plsc.training.reporting.console import Console
from plsc.training.resolving import resolve
from plsc.training.stopping import Stop, StoppedByCaller, Watchdog

# What one host may set differently from another.
_LOCAL_SETTINGS = {
    "data_dir",
    "label_file",
    "val_dir",
    "merge_classes",
    "output",  # It must be the same folder, which is tried out.
    "logdir",
    "num_workers",
    "stall_timeout",
    "on_log",
}
# Two runs at once would mix up their exchanges between the ranks.
_job_is_busy = threading.Lock()
# What Paddle makes of a collective whose peer has gone.
_LOST_PEER = re.compile(r"^std::exception$|gloo|nccl error|TCP (receive|send) error", re.IGNORECASE)

Recipe = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Run:
    """A finished run. `output` is its folder, and `best` and `last` are its best and its last checkpoint.

    Without validation, `best` is the last checkpoint.
    """

    output: Path
    best: Path
    last: Path


@overload
def train(recipe: Recipe = None, *, data: Any = None, dry_run: Literal[True], **settings: Any) -> None: ...
@overload
def train(recipe: Recipe = None, *, data: Any = None, **settings: Any) -> Run: ...
def train(recipe: Recipe = None, *, data: Any = None, **settings: Any) -> Run | None:
    """Train a model, as `plsc train` does, and return a `Run`. Under Paddle's launcher, call it on every
    rank.

    - `recipe` is a YAML file, the name of a bundled recipe, or None.
    - `data` takes the place of `data_dir`. It is anything with a length whose items are `(array, label)`.
    - Any other keyword is a setting, and overrides the recipe. `backbone` also takes a Layer or its class,
      and settings such as `transform` and `loss` take functions.

    A mistake in the settings or the data raises `UserError`. A run that is stopped or diverges raises
    `Aborted`. With `dry_run=True`, the result is None.
    """
    recipe = settings.pop("config_file", recipe)
    given = {name: _with_paths_as_text(value) for name, value in settings.items()}
    try:
        return run_with(Layers.read(os.fspath(recipe) if recipe else None, given, "plsc.train", data))
    except StoppedByCaller as stop:
        raise stop.error from stop.error.__cause__


def run_with(layers: Layers, owns_the_process: bool = False) -> Run | None:
    """A stall ends the process only if the run owns it, or if it is a rank that others wait for."""
    common = layers.settings.model_dump(mode="json", exclude=_LOCAL_SETTINGS)
    if not owns_the_process:  # The caller may change its working folder while the run goes on.
        if not layers.has("output"):
            layers.add(Level.SUGGESTED, "the default", output=str(layers.settings.output_folder))
        layers.restate(**output.absolute_paths(layers.settings, "output", "logdir"))
    given = layers.settings
    home = given.output_folder
    has_ranks = launcher.ranks() > 1
    writes = launcher.rank() == 0 and not given.dry_run
    stop = Stop(os.getppid() if has_ranks else None, passes_signals_on=not owns_the_process and not has_ranks)
    loader: Loader | None = None

    def on_stall(doing: str) -> None:
        reason = f"rank {launcher.rank()} {doing}"
        stop.fail(Aborted(reason))
        if loader:
            loader.kill_workers()
        if owns_the_process or has_ranks:
            _end_the_process(reason)
        console.warn(f"{reason}; the run will save and end when it can")

    output.refuse_overwriting(home, given.resume)
    with ExitStack() as owned:
        console = owned.enter_context(Console(shown=launcher.rank() == 0))
        watchdog = owned.enter_context(Watchdog(given.stall_timeout, on_stall))
        owned.enter_context(_explaining_losses(watchdog))
        if given.dry_run:
            owned.enter_context(index_cache.read_only())
        # Checkpoints must stay as they are while one is chosen. Otherwise a mistake leaves no folder behind.
        is_claimed = writes and bool(folder.newest_first(home))
        if is_claimed:
            owned.enter_context(output.claim(home))
        if has_ranks:
            owned.enter_context(_taking_the_job())
            watchdog.beat("waiting for the other ranks to start")
            _join(given)
            _require_agreement(common)
        watchdog.beat("checking the checkpoint")
        resumed = starting_point.checkpoint_to_resume(given, console, watchdog.beat)
        watchdog.pause()  # Indexing a large dataset takes as long as it takes.
        run = resolve(layers, resumed, console)
        _join(given)
        with late_imports():
            from plsc.training import assembling
        if given.dry_run:
            assembling.describe(run, console)
            return None

        if writes and not is_claimed:
            owned.enter_context(output.claim(home))
            if folder.newest_first(home):  # Another run has come and gone meanwhile.
                output.refuse_overwriting(home, resumes=False)
        if writes:
            console.log_to(home)
        owned.push(lambda _kind, error, _trace: console.note(f"ended: {error!r}") if error else None)
        owned.enter_context(stop)
        watchdog.beat("starting")
        if has_ranks:
            _require_shared_output(home)
            _require_agreement({"data_dir's fingerprint": run.dataset.fingerprint})
            _require_agreement({"the checksum of data_dir's images": run.dataset.marks.get("images")})
        loader = owned.enter_context(assembling.open_loader(run))
        last = assembling.assemble(run, loader, console, stop, watchdog, owned).train()
        best, _ = folder.best(home) or (last, None)
        return Run(home, best, last)


def _join(settings: Settings) -> None:
    with late_imports():
        from plsc.distributed.joining import join
    join("auto" if settings.gpu_memory else settings.device, side_streams=settings.side_streams)


@contextmanager
def _taking_the_job() -> Iterator[None]:
    if not _job_is_busy.acquire(blocking=False):
        raise UserError(
            "the ranks of this job are training already; under the launcher, start one run at a time"
        )
    try:
        yield
    finally:
        _job_is_busy.release()


def _require_agreement(own: dict[str, Any]) -> None:
    """Hosts are started by separate commands, and would otherwise train on quietly with their differences."""
    first, *others = job.all_gather_json(own)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other.get(name) != value:
                raise UserError(f"{name} is {value} on rank 0, but {other.get(name)} on rank {rank}")


def _require_shared_output(home: Path) -> None:
    def leave_mark() -> str:
        mark = home / folder.unpublished_name()
        mark.mkdir()
        return mark.name

    mark = home / on_first_rank(leave_mark, f"write to output {home}")
    for rank, sees_mark in enumerate(job.all_gather_json(mark.exists())):
        if not sees_mark:
            raise UserError(f"output {home} of rank {rank} is not rank 0's: it must be on shared storage")


def _end_the_process(reason: str) -> None:
    """Exit at once, because a blocked exchange never returns."""
    try:
        advice = "a rank is dead or stalled, or the network or the storage hangs. Restart with --resume True"
        print(f"\nplsc train: {reason}: {advice}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


@contextmanager
def _explaining_losses(watchdog: Watchdog) -> Iterator[None]:
    """Turn the loss of a data worker or of another rank into an `Aborted` that explains it."""
    rank = launcher.rank()
    try:
        yield
    except WorkerError as error:
        raise Aborted(f"rank {rank}'s {error}. Restart with --resume True") from error
    except (RuntimeError, OSError, ValueError) as error:
        if launcher.ranks() == 1 or not _LOST_PEER.search(str(error)):
            raise
        raise Aborted(
            f"rank {rank} lost contact with another rank while {watchdog.doing or 'opening the data'}: "
            "that rank died or the network failed; see the ranks' logs. Restart with --resume True"
        ) from error


def _with_paths_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_with_paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
