"""`--dry_run True`: what a run would do, with no step built and nothing written."""

import paddle

import plsc
from plsc.checkpoint.manifest import Progress
from plsc.data import Loader
from plsc.distributed import job
from plsc.training import model
from plsc.training.reporting.console import Console
from plsc.training.resolving import ResolvedRun
from plsc.training.schedule import Schedule
from plsc.training.startup import announce
from plsc.training.validator import open_targets


def describe(run: ResolvedRun, console: Console) -> None:
    settings, dataset = run.settings, run.dataset
    plsc.init(settings.device)
    Loader(dataset, settings.batch_size, job.rank(), job.world_size()).close()
    progress = run.resumed.manifest.progress if run.resumed else Progress()
    schedule = Schedule(settings, job.world_size(), len(dataset), progress)
    announce(settings, dataset, schedule, console)
    start = run.resumed.path if run.resumed else settings.pretrained or "random weights"
    targets = open_targets(run, console)
    console.say(f"starts from {start}, and writes {settings.output_folder}")
    console.say(f"validates on {', '.join(targets) or 'nothing'}")

    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()), paddle.utils.unique_name.guard():
        plan, memory = model.plan(settings, dataset.num_classes, run.teacher)
    console.say(plan)
    console.say(memory)
    console.say("dry run: nothing was written")
