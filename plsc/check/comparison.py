"""The native head against the stock ops. `kernels: auto` runs this module before it first trusts a GPU."""

from collections.abc import Iterator

import plsc
from plsc import device
from plsc.check.running import Verdict, cases, exacting
from plsc.device import trial


def compare() -> Iterator[Verdict]:
    """Call on every rank. The outcome is kept for later runs."""
    failures = []
    for (name, native), stock in zip(
        cases("native", True).items(), cases("graph", True).values(), strict=True
    ):
        with exacting():
            errors = native.differences_from(stock)
        verdict = Verdict.of_all_ranks(f"native against stock ops, {name}", errors, native.tolerance)
        failures += [] if verdict.passed else [f"{name}: error {verdict.error:.1e}"]
        yield verdict
    trial.remember(device.current().load_head(), "; ".join(failures))


if __name__ == "__main__":
    plsc.init("gpu")
    print(*compare(), sep="\n")
