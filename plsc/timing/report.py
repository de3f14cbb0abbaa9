"""The figures of a recipe's step, and their Markdown table."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

HEADER = (
    "| Recipe | Images a second | ms a step | Host's ms | Limit | Head's share | Peak GiB a rank | Backbone "
    "| Notes |\n"
    "|---|--:|--:|--:|---|--:|--:|---|---|"
)
# Of a step. A host that needs more leaves the GPU idle whenever it is a little late.
_HOST_IS_THE_LIMIT = 0.9


@dataclass(frozen=True)
class Result:
    recipe: str
    seconds: float | None = None  # of the median step. If it is None, `note` says why the recipe did not run.
    host_seconds: float = 0.0  # that the host needs to queue a step, or 0 if the host does not run ahead
    head_seconds: float = 0.0  # of a step without its backbone
    images: int = 0  # in a step
    peak_bytes: int = 0  # of the fullest rank's device
    backbone: str = ""
    note: str = ""
    threads: int = 0  # of a rank
    settings: dict[str, Any] = field(default_factory=dict)  # those that are not left to their defaults


def median_of(rounds: Sequence[Result]) -> Result:
    failed = [each for each in rounds if each.seconds is None]
    if failed:
        return failed[0]
    if any(each.settings != rounds[0].settings for each in rounds):
        return Result(rounds[0].recipe, note="the weights that it starts from changed between its rounds")
    return replace(
        rounds[0],
        seconds=statistics.median(each.seconds or 0 for each in rounds),
        host_seconds=statistics.median(each.host_seconds for each in rounds),
        head_seconds=statistics.median(each.head_seconds for each in rounds),
        peak_bytes=max(each.peak_bytes for each in rounds),
    )


def row(result: Result) -> str:
    if result.seconds is None:
        return f"| {result.recipe} | | | | | | | | {result.note} |"
    speed = f"{result.images / result.seconds:,.0f} | {result.seconds * 1e3:,.1f}"
    limit = "host" if result.host_seconds > _HOST_IS_THE_LIMIT * result.seconds else "GPU"
    host = f"{result.host_seconds * 1e3:,.1f} | {limit}" if result.host_seconds else "|"
    head = f"{result.head_seconds / result.seconds:.1%}"
    peak = f"{result.peak_bytes / 2**30:.2f}"
    return f"| {result.recipe} | {speed} | {host} | {head} | {peak} | {result.backbone} | {result.note} |"
