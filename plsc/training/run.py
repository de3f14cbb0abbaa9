"""`plsc.train`: a run from its settings to its end. What can be refused is, before Paddle loads."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, overload

from plsc import launcher, logs
from plsc.checkpoint import folder
from plsc.data import WorkerError, index_cache
from plsc.errors import Aborted
from plsc.settings import Settings, load_settings
from plsc.training import output
from plsc.training.reporting.console import Console
from plsc.training.resolving import resolve
from plsc.training.stopping import StoppedByCaller, Watchdog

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
        return run_with(load_settings(os.fspath(recipe) if recipe else None, given, "plsc.train", data))
    except StoppedByCaller as stop:
        raise stop.error from stop.error.__cause__


def run_with(settings: Settings) -> Run | None:
    rank, home = launcher.rank(), settings.output_folder
    parent = os.getppid() if launcher.ranks() > 1 else None
    if not settings.resume:
        output.refuse_overwriting(home)
    with ExitStack() as stack:
        console = stack.enter_context(closing(Console(shown=rank == 0)))
        if settings.dry_run:
            stack.enter_context(index_cache.read_only())
        run = resolve(settings, console.say)
        if rank == 0 and not settings.dry_run:
            stack.enter_context(output.claim(home, settings.resume))
            console.log_to(home)
        with logs.keeping_the_root_logger():
            from plsc.training import dry_run, startup
        stack.enter_context(startup.keeping_the_mode())
        if settings.dry_run:
            dry_run.describe(run, console)
            return None
        with (
            Watchdog(settings.stall_timeout, f"rank {rank}") as watchdog,
            _explaining_losses(watchdog),
            startup.started(run, console, watchdog, parent) as trainer,
        ):
            last = trainer.run()
        return Run(home, (folder.best(home) or (last,))[0], last)


@contextmanager
def _explaining_losses(watchdog: Watchdog) -> Iterator[None]:
    """Of a data worker or another rank."""
    rank = launcher.rank()
    try:
        yield
    except WorkerError as error:
        raise Aborted(f"rank {rank}'s {error}. Restart with --resume True") from error
    except (RuntimeError, OSError, ValueError) as error:
        if launcher.ranks() == 1 or not _LOST_PEER.search(str(error)):
            raise
        raise Aborted(
            f"rank {rank} lost contact with another rank while {watchdog.doing}: that rank died or "
            "the network failed; see the ranks' logs. Restart with --resume True"
        ) from error


def _with_paths_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_with_paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
