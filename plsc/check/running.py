"""Running the scenarios, with one verdict for all ranks."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import paddle
from paddle.base import core

from plsc.check.cases import low_precision_scenarios, scenarios
from plsc.check.scenario import Scenario
from plsc.distributed import job

# Between them they use every CUDA kernel.
QUICK = (
    "arcface",
    "sub-centres and filtering",
    "positives above the quota, on one rank",
    "clipping",
    "bfloat16 centres",
    "float16 backbone",
)


@dataclass(frozen=True)
class Verdict:
    name: str
    error: float  # the largest of any rank
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        word = "pass" if self.passed else "FAIL"
        return f"{word}  {self.name}: error {self.error:.1e}, allowed {self.tolerance:.0e}"


def verdicts(kernels: str, quick: bool = False) -> Iterator[Verdict]:
    """Call on every rank. Only a GPU trains in mixed precision, so only there is that checked."""
    cases = {**scenarios(kernels), **low_precision_scenarios(kernels)}
    for name, scenario in cases.items():
        if (name in QUICK or not quick) and (scenario.amp_dtype is None or job.on_gpu()):
            yield Verdict(f"kernels: {kernels}, {name}", _largest_error(scenario), scenario.tolerance)


def _largest_error(scenario: Scenario) -> float:
    with _true_float32(), _no_warnings(), paddle.amp.auto_cast(enable=False):
        errors = np.array(scenario.errors())
    return float(np.max(job.all_gather_array(errors)))


@contextlib.contextmanager
def _true_float32() -> Iterator[None]:
    """Recent GPUs multiply float32 matrices with 11 bits (TF32), which would hide small faults."""
    if not hasattr(core, "set_cublas_switch"):  # a CPU build
        yield
        return
    allowed = core.get_cublas_switch()
    core.set_cublas_switch(False)
    try:
        yield
    finally:
        core.set_cublas_switch(allowed)


@contextlib.contextmanager
def _no_warnings() -> Iterator[None]:
    """They would be about the scenarios' settings, not the user's."""
    log = logging.getLogger("plsc")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
