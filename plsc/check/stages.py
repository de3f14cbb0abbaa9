"""The steps of `plsc check` on one rank, in order, each with a workaround for its failure."""

import os
import platform
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata

import paddle

import plsc
from plsc import device, launcher
from plsc.check import exchanges, whole_step
from plsc.distributed import job
from plsc.errors import UserError
from plsc.kernels.build import KernelsUnavailable
from plsc.settings.values import FAMILIES
from plsc.trials import record, running
from plsc.trials.comparing import compare
from plsc.trials.running import Verdict

HEADING = "== "
_STALL_SECONDS = 600
_VARIABLES = ("CUDA_", "NCCL_", "GLOO_", "FLAGS_", "PLSC_", "CXX")


@dataclass(frozen=True)
class Stage:
    title: str
    workaround: str
    run: Callable[[], Iterable[Verdict | str]]

    def failure(self, cause: str) -> str:
        return f"FAIL at the step '{self.title}': {cause}\nWorkaround: {self.workaround}"


def stages(here: device.Device, ranks: int, kernels: str, quick: bool, side_streams: bool) -> list[Stage]:
    def start() -> list[str]:
        plsc.init(here.kind.lower(), side_streams=side_streams)
        return _facts()

    network = "name the network interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, or train on one rank"
    found = [Stage("starting", f"check that this Paddle build suits the driver; {network}", start)]
    if ranks > 1:
        nccl = "set NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 (NCCL_DEBUG=INFO says more), or train on one rank"
        found.append(Stage("collectives", nccl, exchanges.verdicts))
    built_in = "try --side_streams False; failing that, train with --device cpu"
    native = f"try --side_streams False; failing that, {_without(here, 'head')}"
    trained: running.Trained = {}
    if kernels != "native":
        found.append(Stage("built-in ops", built_in, lambda: running.verdicts("graph", quick, trained)))
    if kernels != "graph":
        found.append(Stage("native head", native, lambda: running.verdicts("head", quick, trained)))
        found += [_comparison(here, family, trained) for family in FAMILIES if _is_compared(here, family)]
    if here.needs_trial:
        workaround = "train with --data_format NCHW, or with --fp16 False"
        used = "graph" if kernels == "graph" else "auto"
        found.append(Stage("mixed precision", workaround, lambda: whole_step.verdicts(used)))
        workaround = "train without freeze_layers"
        found.append(Stage("frozen layers", workaround, lambda: whole_step.frozen_prefix(used)))
    return found


def _is_compared(here: device.Device, family: str) -> bool:
    """A CPU's head has been compared with float64, and needs no verdict for later runs."""
    return family in here.families and (family != "head" or here.needs_trial)


def _comparison(here: device.Device, family: str, trained: running.Trained) -> Stage:
    title = f"native {family} against built-in ops"
    if family == "attention" and here.needs_trial:
        return Stage(title, _without(here, family), _fused_attention)
    return Stage(title, _without(here, family), partial(compare, family, trained))


def _without(here: device.Device, family: str) -> str:
    others = [each for each in FAMILIES if each in here.families and each != family]
    return f"train with --kernels {','.join(others)}"


def _fused_attention() -> Iterator[str]:
    """Not every build of Paddle has this op, so it is tried in a process of its own, and fails no check."""
    record.Trial("attention").forget()
    failure = record.failure("attention")
    yield f"a ViT will use the plain form: {failure}" if failure else "a ViT will use the fused form"


def run(stages: list[Stage]) -> int:
    """Returns the exit status."""
    failures = []
    count = 0
    for stage in stages:
        _say(HEADING + stage.title)
        cause = None
        try:
            for line in _watched(stage):
                _say(line)
                if isinstance(line, Verdict):
                    count += 1
                    if not line.passed and not cause:
                        cause = str(line).removeprefix("FAIL  ")
        except UserError as error:  # raised on all ranks alike, so they can go on together
            cause = str(error)
        except Exception as error:
            traceback.print_exc()
            summary = " ".join(str(error).strip().split("\n\n")[-1].split())
            print(stage.failure(f"on rank {launcher.rank()}, {summary}"), flush=True)
            return 1
        if cause:
            failures.append(stage.failure(cause))
    _say("\n".join(failures) or f"PASS: {count} cases on {job.world_size()} {device.current().kind} rank(s)")
    return 1 if failures else 0


def _watched(stage: Stage) -> Iterable[Verdict | str]:
    """Run the stage under a time limit, because a collective that cannot reach a rank never returns."""

    def give_up() -> None:
        print(stage.failure(f"rank {launcher.rank()} was stuck for {_STALL_SECONDS} s"), flush=True)
        os._exit(1)

    timer = threading.Timer(_STALL_SECONDS, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield from stage.run()
    finally:
        timer.cancel()


def _facts() -> list[str]:
    """What a bug report needs."""
    here = device.current()
    own = f"{here.description()}, {here.free_bytes() / 2**30:.1f} GiB free"
    version = next((each.version for each in metadata.distributions(name="plsc-static")), "(not installed)")
    variables = [
        f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)
    ]
    try:
        compiler = here.compiler_version()
    except KernelsUnavailable as error:
        compiler = str(error)
    return [
        f"plsc {version}, Paddle {paddle.__version__} ({paddle.version.commit[:8]}), "
        f"Python {sys.version.split()[0]}, {platform.platform()}",
        *(f"rank {rank}: {facts}" for rank, facts in enumerate(job.all_gather_json(own))),
        f"compiler: {compiler}",
        f"environment: {' '.join(variables)}",
    ]


def _say(line: object) -> None:
    if launcher.rank() == 0:
        print(line, flush=True)
