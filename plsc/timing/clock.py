"""The time of a piece of work."""

import statistics
import time
from collections.abc import Callable

_WARM_UP_STEPS = 4
_MOST_STEPS = 2000


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(
    step: Callable[[], object], seconds: float = 2, agree: Callable[[float], float] = float
) -> float:
    """The median of about `seconds` of steps, after a few that let the heap grow to its size.

    Ranks that must take the same number of steps give `agree`, which turns their times into a common one.
    """
    step()  # It may compile.
    warm_up = 0.0
    for _ in range(_WARM_UP_STEPS):
        latest = agree(seconds_of(step))
        warm_up += latest
        if warm_up > 2 * seconds:
            break
    count = min(1 + int(seconds / latest), _MOST_STEPS)
    return statistics.median(seconds_of(step) for _ in range(count))
