"""How a timing is declared and taken."""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.results import Figure
from plsc.timing.processes import Failed, in_own_process

# With these, glibc keeps freed memory, which can double a peer's speed. The trainer does that for itself.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}


@dataclass(frozen=True)
class Contender:
    name: str
    kind: str  # see `Figure`
    measure: Callable[[], float]  # It runs in a process of its own, and returns seconds.
    ranks: int = 1
    variables: Callable[[], dict[str, str]] = dict


def ours(measure: Callable[..., float], *arguments: object, name: str = "plsc", ranks: int = 1) -> Contender:
    return Contender(name, "ours", partial(measure, *arguments), ranks)


def peer(name: str, measure: Callable[..., float], *arguments: object) -> Contender:
    return Contender(name, "peer", partial(measure, *arguments), variables=KEEP_FREED_MEMORY.copy)


def floor(name: str, measure: Callable[..., float], *arguments: object) -> Contender:
    return Contender(name, "floor", partial(measure, *arguments), variables=KEEP_FREED_MEMORY.copy)


@dataclass(frozen=True)
class Case:
    """One row of a table."""

    name: str
    contenders: Sequence[Contender]
    shows_memory: bool = False


def figures(table: str, case: Case, rounds: int, machine: str, versions: str) -> Iterator[Figure]:
    """The contenders take turns, so that a change in the machine's speed reaches all of them."""
    outcomes: dict[str, list] = {contender.name: [] for contender in case.contenders}
    for _ in range(rounds):
        for contender in case.contenders:
            try:
                outcome = in_own_process(contender.measure, contender.ranks, contender.variables())
            except Failed as error:
                raise Failed(f"{case.name}, {contender.name}: {error}") from None
            print(f"{case.name}, {contender.name}: {1e3 * outcome.value:,.2f} ms", file=sys.stderr)
            outcomes[contender.name].append(outcome)
    for contender in case.contenders:
        times = [1e3 * outcome.value for outcome in outcomes[contender.name]]
        peak = max(outcome.resident_bytes for outcome in outcomes[contender.name]) / 2**30
        yield Figure(
            table=table,
            case=case.name,
            contender=contender.name,
            kind=contender.kind,
            ms=statistics.median(times),
            fastest_ms=min(times),
            slowest_ms=max(times),
            peak_gib=peak if case.shows_memory and contender.kind != "floor" else None,
            machine=machine,
            versions=versions,
        )
