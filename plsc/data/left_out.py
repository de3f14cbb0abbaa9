"""Telling the user what a set holds that is not used."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

log = logging.getLogger(__name__)

_is_reported = ContextVar("is_reported", default=True)


def report_left_out(place: Path | str, left_out: Sequence[str]) -> None:
    if left_out and _is_reported.get():
        log.warning("%s: left out %s", place, "; ".join(left_out))


@contextmanager
def unreported() -> Iterator[None]:
    """Silence those reports, for a reading that is only a trial."""
    token = _is_reported.set(False)
    try:
        yield
    finally:
        _is_reported.reset(token)
