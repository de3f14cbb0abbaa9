"""One family's comparison, made in this process."""

from collections.abc import Iterator

from plsc import device
from plsc.errors import UserError
from plsc.step import machine
from plsc.trials import layers, training
from plsc.trials.record import Trial
from plsc.trials.running import Trained, Verdict


def compare(family: str, trained: Trained) -> Iterator[Verdict]:
    """Call on every rank. It trains what is not in `trained`. A GPU keeps the outcome for later runs."""
    if obstacle := machine.survey({family}).obstacles.get(family):
        raise UserError(f"the kernels {obstacle}")
    trial = Trial(family) if device.current().needs_trial else None
    if trial:
        trial.forget()
    failures = []
    verdicts = training.verdicts(family, trained) if family in training.CASES else layers.verdicts(family)
    for verdict in verdicts:
        if not verdict.passed:
            failures.append(f"{verdict.name}: error {verdict.error:.1e}")
        yield verdict
    if trial:
        trial.remember("; ".join(failures))
