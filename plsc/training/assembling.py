"""From a resolved run to its `Trainer`, or to the lines of a dry run. Call these on every rank."""

import math
import shutil
from contextlib import ExitStack, closing

import psutil

from plsc import device, launcher, scope
from plsc.checkpoint import folder
from plsc.checkpoint.agreement import on_every_rank, on_first_rank
from plsc.checkpoint.files import refuse_unstorable
from plsc.checkpoint.saving import class_bytes
from plsc.data import Augmentation, Loader
from plsc.device.planned import PlannedGpu
from plsc.distributed import job
from plsc.errors import UserError
from plsc.process import keeping_the_random_state
from plsc.settings.groups import LEAST_WORKERS, MOST_WORKERS
from plsc.step.plan import TooLarge, memory
from plsc.training import output, warm_start
from plsc.training.program import TrainingProgram, plan
from plsc.training.reporting.console import Console
from plsc.training.reporting.journal import Journal
from plsc.training.resolving import ResolvedRun
from plsc.training.stopping import Stop, Watchdog
from plsc.training.trainer import Trainer
from plsc.training.validator import EvaluationCopy, Validator, open_targets


def describe(run: ResolvedRun, console: Console) -> None:
    """What a run would do, with no step built and nothing written."""
    settings = run.settings
    values = settings.model_dump(mode="json")
    console.say("settings, other than the defaults, and where each comes from:")
    for name, source in run.sources.items():
        shown = ",".join(map(str, values[name])) if isinstance(values[name], list) else values[name]
        line = f"{name}: {shown}"
        console.say(f"  {line:<40} {source}")
    here = device.current()
    if settings.gpu_memory:
        here = PlannedGpu(settings.gpu_memory, settings.amp_dtype if settings.fp16 else None)
    _announce(run, here.kind, console)
    targets = open_targets(run, console)
    start = run.resumed.path if run.resumed else settings.pretrained or "random weights"
    console.say(f"starts from {start}, and writes {settings.output_folder}")
    console.say(f"validates on {', '.join(targets) or 'nothing'}")
    try:
        with keeping_the_random_state(), device.planning_for(here), job.alone(as_one_of=run.ranks):
            planned, backbone = plan(settings, run.dataset.num_classes, run.teacher)
    except TooLarge as error:
        is_local = not settings.ranks and not settings.gpu_memory
        advice = ". To plan a job on other machines, give --ranks and --gpu_memory" if is_local else ""
        raise UserError(f"{error}{advice}") from None
    options = planned.heads[0].options
    shard = math.ceil(options.num_classes / (run.ranks if options.model_parallel else 1))
    console.say(f"each rank holds {shard:,} classes, and samples {options.quota(shard):,} of them in a step")
    console.say(planned)
    console.say(backbone)
    console.say(f"at most {planned.most_classes():,} classes would fit on these ranks")
    console.say("dry run: nothing was written")


def open_loader(run: ResolvedRun) -> Loader:
    settings = run.settings
    loaded = run.teacher.loaded(run.preprocessing) if run.teacher else run.preprocessing
    # The rank keeps a core to itself, since a GPU idles whenever its host is late.
    spare_cores = len(psutil.Process().cpu_affinity()) // launcher.ranks_on_this_host() - 1
    usual_workers = min(max(spare_cores, LEAST_WORKERS), MOST_WORKERS)
    return Loader(
        run.dataset,
        settings.batch_size,
        job.rank(),
        job.world_size(),
        settings.seed,
        loaded.image_size,
        Augmentation.of(settings),
        usual_workers if settings.num_workers is None else settings.num_workers,
        settings.max_broken_share,
        run.order,
        loaded.resizing,
        settings.function("transform"),
    )


def assemble(
    run: ResolvedRun, loader: Loader, console: Console, stop: Stop, watchdog: Watchdog, owned: ExitStack
) -> Trainer:
    """Build the trainer. Everything that it holds is released when `owned` closes."""
    settings = run.settings
    resumed = run.resumed
    targets = open_targets(run, console)
    _announce(run, device.current().kind, console)

    watchdog.beat("building the program")
    owned.enter_context(keeping_the_random_state())
    owned.enter_context(scope.private())
    with console.if_slow("building the model", "the first run on a machine also compiles the kernels"):
        program = TrainingProgram(settings, run.dataset.num_classes, run.schedule, run.teacher)
    owned.callback(program.close)
    console.say(program.plan)
    for report in program.reports:
        if settings.verbose:
            console.say(report)
        else:
            console.note(report)
    copy = owned.enter_context(closing(EvaluationCopy(run, program, watchdog.beat)))
    on_every_rank(lambda: copy.try_out(bool(targets), console), "try the backbone")
    _refuse_what_cannot_be_saved(run, program)

    watchdog.beat("loading the checkpoint")
    if resumed:
        on_every_rank(
            lambda: warm_start.resume(resumed, settings, program, console, watchdog.beat), "load a checkpoint"
        )
    else:
        warm_start.start(run, program, copy, console, watchdog.beat)
    taught = run.teacher.targets(settings, run.dataset, console.say, watchdog.beat) if run.teacher else None

    def prepare_output() -> None:
        if resumed:
            folder.continue_from(resumed.path, resumed.step, settings.output_folder)
        folder.tidy(settings.output_folder)
        output.describe_run(settings, run.dataset, targets)

    on_first_rank(prepare_output, f"write to output {settings.output_folder}")
    journal = owned.enter_context(closing(Journal(settings, console, resumed.step if resumed else -1)))
    validator = Validator(run, targets, program, copy, console)
    return Trainer(run, loader, taught, program, validator, journal, console, stop, watchdog)


def _refuse_what_cannot_be_saved(run: ResolvedRun, program: TrainingProgram) -> None:
    home = run.settings.output_folder
    needed = run.dataset.num_classes * class_bytes(program.head.store)
    for tensors in program.saved_outlines():
        refuse_unstorable(tensors)
        needed += sum(each.nbytes for each in tensors.values())
    free = on_first_rank(lambda: shutil.disk_usage(home).free, f"read {home}")
    if 0 < free < needed:  # Some mounted stores report no size at all.
        raise UserError(f"a checkpoint takes {memory(needed)}, and output {home} has {memory(free)} free")


def _announce(run: ResolvedRun, device_kind: str, console: Console) -> None:
    settings = run.settings
    dataset = run.dataset
    schedule = run.schedule
    name = settings.dataset or ", ".join(settings.data_dir) or "data"
    if settings.use_synthetic_dataset:
        name = f"generated data in place of {settings.dataset}" if settings.dataset else "generated data"
    held = dataset.held_out
    held_classes = len(held.class_ends) if held else 0
    console.say(f"{name}: {len(dataset):,} images of {dataset.num_classes - held_classes:,} classes")
    if held:
        console.say(f"held out for validation: another {len(held):,} images of {held_classes:,} classes")
    console.say(
        f"{run.architecture.backbone} on {run.ranks} {device_kind} rank(s): "
        f"{schedule.last_step:,} steps of {schedule.images_per_step:,} images, "
        f"learning rate {schedule.base_rate:.4g} with {settings.optimizer}"
    )
    if schedule.warmup_end > schedule.last_step:
        console.say(f"the run ends inside its warm-up of {schedule.warmup_end:,} steps (warmup_num)")
