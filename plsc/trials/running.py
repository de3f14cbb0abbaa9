"""Running the scenarios, with one verdict for all ranks."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle

from plsc import device
from plsc.distributed import job
from plsc.trials.cases import low_precision_scenarios, scenarios
from plsc.trials.scenario import Scenario

# Between them they use every CUDA kernel of the head.
QUICK = (
    "arcface",
    "sub-centres and filtering",
    "positives above the quota, on one rank",
    "clipping",
    "adamw",
    "bias, correction, weights and an ignored label",
    "bfloat16 centres",
    "float16 backbone",
)
Trained = dict[tuple[str, str], Scenario]  # by kernels and name


@dataclass(frozen=True)
class Verdict:
    name: str
    error: float  # the largest of any rank
    tolerance: float

    @classmethod
    def of_all_ranks(cls, name: str, errors: Sequence[float], tolerance: float) -> "Verdict":
        return cls(name, float(np.max(job.all_gather_array(np.array(errors, float)))), tolerance)

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        word = "pass" if self.passed else "FAIL"
        return f"{word}  {self.name}: error {self.error:.1e}, allowed {self.tolerance:.0e}"


def cases(kernels: str, quick: bool) -> dict[str, Scenario]:
    """The scenarios by name, without those in a half-precision type that this device lacks."""
    usable = (None, *device.current().half_types)
    return {
        name: scenario
        for name, scenario in {**scenarios(kernels), **low_precision_scenarios(kernels)}.items()
        if (name in QUICK or not quick) and scenario.amp_dtype in usable
    }


def verdicts(kernels: str, quick: bool = False, trained: Trained | None = None) -> Iterator[Verdict]:
    """Compare each scenario with float64 NumPy. Call it on every rank. They are added to `trained`."""
    for name, scenario in cases(kernels, quick).items():
        with exacting():
            errors = scenario.errors()
        if trained is not None:
            trained[kernels, name] = scenario
        yield Verdict.of_all_ranks(f"kernels: {kernels}, {name}", errors, scenario.tolerance)


@contextlib.contextmanager
def exacting() -> Iterator[None]:
    """True float32, and no warnings about the scenarios' own settings."""
    log = logging.getLogger("plsc")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with device.current().true_float32(), paddle.amp.auto_cast(enable=False):
            yield
    finally:
        log.setLevel(level)
