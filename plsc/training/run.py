"""A run from its settings to its exit: all that can be refused before Paddle loads is refused here."""

import os
import re
from contextlib import nullcontext

from plsc import launcher
from plsc.data import Dataset, GeneratedIdentities, WorkerError, index_cache, open_dataset
from plsc.data.holding_out import hold_out
from plsc.settings import Settings
from plsc.training import origin, output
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
    if settings.dry_run:
        with index_cache.read_only():
            dataset = _open_data(settings)
            from plsc.training.dry_run import describe

            return describe(origin.settle(settings, dataset), dataset)
    dataset = _open_data(settings)
    with output.claim(folder, settings.resume) if rank == 0 else nullcontext():
        settings = origin.settle(settings, dataset)
        from plsc.training.startup import started

        try:
            with (
                Watchdog(settings.stall_timeout, f"rank {rank}") as watchdog,
                started(settings, dataset, watchdog, parent) as trainer,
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


def _open_data(settings: Settings) -> Dataset:
    if settings.use_synthetic_dataset:
        return GeneratedIdentities(settings.num_classes or 0)
    reading = settings.model_dump(
        include={"label_file", "is_bin", "num_classes", "label_column", "class_depth"}
    )
    dataset = open_dataset(settings.data_dir, **reading)
    return hold_out(dataset, settings.holdout_share, settings.seed) if settings.holdout_share else dataset
