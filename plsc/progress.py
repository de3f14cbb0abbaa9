"""Progress of long work: a bar on a terminal, and a line now and then in a log."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from plsc import launcher

SECONDS_BETWEEN_LINES = 20


class _Lines:
    """A log cannot redraw a line, so each state of a bar becomes a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress(
    items: Iterable[Any] | None, doing: str, unit: str, total: int | None = None, shown: bool = True
) -> Any:
    """A `tqdm` on rank 0. Work that is over in a moment shows nothing."""
    is_live = sys.stderr.isatty()
    interval = 0.2 if is_live else SECONDS_BETWEEN_LINES
    file: Any = sys.stderr if is_live else _Lines()
    return tqdm(
        items,
        doing,
        total,
        leave=False,
        file=file,
        mininterval=interval,
        maxinterval=2 * interval,
        disable=not shown or launcher.rank() > 0,
        unit=f" {unit}",
        delay=max(interval, 1),
        bar_format=None if is_live else "{desc}: {n:,} of {total:,}{unit}, {remaining} left",
    )
