"""results.csv, which holds every timing, and the Markdown tables that are made from it.

It must run on a machine without Paddle.
"""

import csv
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from plsc.drafts import replacing
from plsc.errors import UserError

FILE = Path(__file__).with_name("results.csv")
_OPTIONAL_NUMBERS = ("fastest_ms", "slowest_ms", "peak_gib")


@dataclass(frozen=True)
class Figure:
    table: str
    case: str
    contender: str
    # "ours"; a "variant" of ours; a "peer", which does the same job; or a "floor", which does a part of it
    kind: str
    ms: float  # the median of the rounds
    fastest_ms: float | None
    slowest_ms: float | None
    peak_gib: float | None
    machine: str
    versions: str


_COLUMNS = [each.name for each in fields(Figure)]


def read(file: Path = FILE) -> list[Figure]:
    try:
        with file.open(newline="", encoding="utf-8-sig") as text:
            rows = [row for row in csv.reader(text) if any(row)]
        if rows and rows[0] != _COLUMNS:
            raise ValueError(f"its first line is not {','.join(_COLUMNS)}")
        return [_figure(row) for row in rows[1:]]
    except (OSError, ValueError, csv.Error) as error:
        raise UserError(f"{file} is not a file of timings: {error}") from None


def record(new: Sequence[Figure], file: Path = FILE) -> None:
    """The new figures replace the same machine's earlier ones of their cases, in the same place."""
    cases = _by_case(read(file) if file.exists() else []) | _by_case(new)
    with replacing(file) as draft, draft.open("w", newline="", encoding="utf-8") as text:
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for figures in cases.values():
            writer.writerows(map(_cells, figures))


def markdown(figures: Sequence[Figure]) -> str:
    """One table. Its ratio is that of our time to the fastest peer's, or else to the floor's."""
    machines = sorted({each.machine for each in figures})
    if len(machines) > 1:
        raise UserError(f"the table {figures[0].table} is from several machines, {machines}; keep one's rows")
    cases = [sorted(case, key=lambda each: each.kind != "ours") for case in _by_case(figures).values()]
    names = list(dict.fromkeys(each.contender for case in cases for each in case))
    if len(names) > 2 and all(len(case) == 2 for case in cases):
        # Each case has its own peer, which is named in its row.
        header = ["", names[0], "Peer or floor", ""]
        rows = [[own.case, _shown(own), other.contender, _shown(other)] for own, other in cases]
        rule = ["---", "--:", "---", "--:"]
    else:
        header = ["", *names]
        rows = [[case[0].case, *(_cell(case, name) for name in names)] for case in cases]
        rule = ["---"] + ["--:"] * len(names)
    if any(map(_ratio, cases)):
        header.append("Ratio")
        rule.append("--:")
        rows = [[*row, _ratio(case)] for row, case in zip(rows, cases, strict=True)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _by_case(figures: Sequence[Figure]) -> dict[tuple[str, str, str], list[Figure]]:
    cases: dict[tuple[str, str, str], list[Figure]] = {}
    for each in figures:
        cases.setdefault((each.machine, each.table, each.case), []).append(each)
    return cases


def _figure(cells: list[str]) -> Figure:
    if len(cells) != len(_COLUMNS):
        raise ValueError(f"the row {cells[:3]} has {len(cells)} cells, and not {len(_COLUMNS)}")
    row: dict[str, Any] = dict(zip(_COLUMNS, cells, strict=True))
    for name in _OPTIONAL_NUMBERS:
        row[name] = float(row[name]) if row[name] else None
    row["ms"] = float(row["ms"])
    return Figure(**row)


def _cells(figure: Figure) -> list[object]:
    return [float(f"{value:.4g}") if isinstance(value, float) else value for value in astuple(figure)]


def _cell(case: Sequence[Figure], contender: str) -> str:
    return next((_shown(each) for each in case if each.contender == contender), "")


def _shown(figure: Figure) -> str:
    text = f"{figure.ms:,.0f} ms" if figure.ms >= 99.95 else f"{figure.ms:.3g} ms"
    if figure.fastest_ms != figure.slowest_ms:
        text += f" ±{(figure.slowest_ms - figure.fastest_ms) / 2 / figure.ms:.0%}"
    if figure.peak_gib:
        text += f", {figure.peak_gib:.1f} GiB"
    return text


def _ratio(case: Sequence[Figure]) -> str:
    own = [each.ms for each in case if each.kind == "ours"]
    peers = [each.ms for each in case if each.kind == "peer"]
    floors = [each.ms for each in case if each.kind == "floor"]
    if not own or not (peers or floors):
        return ""
    return f"{own[0] / min(peers or floors):.2f}"
