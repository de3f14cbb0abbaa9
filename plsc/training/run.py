"""A run from its settings to its exit: all that can be refused before Paddle loads is refused here."""

import os
import re
from contextlib import ExitStack, closing

from plsc import launcher
from plsc.data import WorkerError, index_cache
from plsc.settings import Settings
from plsc.training import output
from plsc.training.reporting.console import Console
from plsc.training.resolving import resolve
from plsc.training.stopping import Aborted, Watchdog

# What Paddle makes of a collective whose peer has gone.
_LOST_PEER = re.compile(r"^std::exception$|gloo|nccl error|TCP (receive|send) error", re.IGNORECASE)


def train(settings: Settings) -> None:
    """Run to the last step, or raise `UserError` or `Aborted`."""
    ranks, rank = launcher.ranks(), launcher.rank()
    parent = os.getppid() if ranks > 1 else None
    folder = settings.output_folder
    if not settings.resume:
        output.refuse_overwriting(folder)
    with ExitStack() as stack:
        console = stack.enter_context(closing(Console(shown=rank == 0)))
        if settings.dry_run:
            stack.enter_context(index_cache.read_only())
        run = resolve(settings, console.say)
        if settings.dry_run:
            from plsc.training.dry_run import describe

            return describe(run, console)
        if rank == 0:
            stack.enter_context(output.claim(folder, settings.resume))
            console.log_to(folder)
        from plsc.training.startup import started

        try:
            with (
                Watchdog(settings.stall_timeout, f"rank {rank}") as watchdog,
                started(run, console, watchdog, parent) as trainer,
            ):
                trainer.run()
        except WorkerError as error:
            raise Aborted(f"rank {rank}'s {error}. Restart with --resume True") from error
        except (RuntimeError, OSError, ValueError) as error:
            if ranks == 1 or not _LOST_PEER.search(str(error)):
                raise
            raise Aborted(
                f"rank {rank} lost contact with another rank while {watchdog.doing}: that rank died or "
                "the network failed; see the ranks' logs. Restart with --resume True"
            ) from error
