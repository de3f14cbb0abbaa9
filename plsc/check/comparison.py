"""The native head against the built-in ops. `kernels: auto` runs this module before it first trusts a GPU."""

from collections.abc import Iterator

import plsc
from plsc.check.running import Trained, Verdict, cases, exacting
from plsc.check.scenario import Scenario
from plsc.step.machine import head_trial


def compare(trained: Trained) -> Iterator[Verdict]:
    """Call on every rank. It trains what is not in `trained`. The outcome is kept for later runs."""

    def after_training(kernels: str, name: str) -> Scenario:
        if (scenario := trained.get((kernels, name))) is None:
            scenario = cases(kernels, True)[name]
            with exacting():
                scenario.errors()
        return scenario

    failures = []
    for name in cases("native", True):
        native = after_training("native", name)
        errors = native.differences_from(after_training("graph", name))
        verdict = Verdict.of_all_ranks(f"native against built-in ops, {name}", errors, native.tolerance)
        failures += [] if verdict.passed else [f"{name}: error {verdict.error:.1e}"]
        yield verdict
    head_trial().remember("; ".join(failures))


if __name__ == "__main__":
    plsc.init("gpu")
    print(*compare({}), sep="\n")
