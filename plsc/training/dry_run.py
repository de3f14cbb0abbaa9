"""`--dry_run True`: what a run would do, with no step built and nothing written."""

import paddle

import plsc
from plsc.checkpoint import Checkpoint
from plsc.checkpoint.manifest import Progress
from plsc.data import Dataset, Loader
from plsc.distributed import job
from plsc.settings import Settings
from plsc.training import model, origin
from plsc.training.console import Console
from plsc.training.room import BackboneMemory
from plsc.training.schedule import Schedule
from plsc.training.startup import announce
from plsc.training.validator import open_targets


def describe(settings: Settings, dataset: Dataset) -> None:
    """It refuses what the run would refuse."""
    plsc.init(settings.device)
    console, resumed = Console(shown=job.rank() == 0), origin.resumable(settings)
    Loader(dataset, settings.batch_size, job.rank(), job.world_size()).close()
    progress = Checkpoint(resumed[0]).manifest.progress if resumed else Progress()
    schedule = Schedule(settings, job.world_size(), len(dataset), progress)
    announce(settings, dataset, schedule, console)
    start = f"{resumed[0]}" if resumed else settings.pretrained or "random weights"
    targets = open_targets(settings, dataset, console)
    console.say(f"starts from {start}, and writes {settings.output_folder}")
    console.say(f"validates on {', '.join(targets) or 'nothing'}")

    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()), paddle.utils.unique_name.guard():
        plan = model.plan(settings, dataset.num_classes)
    console.say(plan)
    memory = BackboneMemory.of(program, settings)
    memory.require(plan.machine.free_bytes)
    console.say(memory)
    console.say("dry run: nothing was written")
    console.close()
