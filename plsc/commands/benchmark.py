"""Median step time and peak memory on this CPU, beside peers in PyTorch. Run nothing else meanwhile."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from plsc.commands.parser import Parser
from plsc.device.cpu import Cpu
from plsc.errors import UserError
from plsc.launcher import default_threads
from plsc.timing import report
from plsc.timing.cases import SUITES, Case
from plsc.timing.runner import Result, measure


def main(arguments: Sequence[str]) -> int:
    parser = Parser("plsc benchmark", __doc__)
    parser.add_argument("--suites", default="head,updates", help=f"all, or some of {','.join(SUITES)}")
    parser.add_argument("--num_classes", type=int, default=1_000_000)
    parser.add_argument("--embedding_size", type=int, default=512)
    parser.add_argument("--sample_ratio", type=float, default=0.1)
    parser.add_argument(
        "--batch_size", type=_numbers, default=[128, 512], help="suites but `head` take the first"
    )
    parser.add_argument(
        "--seconds", type=float, default=4, help="of timed steps for each contender in a round"
    )
    parser.add_argument("--rounds", type=int, default=3, help="in each, a table's contenders run in turn")
    parser.add_argument(
        "--output", type=Path, default=Path("output/benchmark"), help="for results.json and plot.png"
    )
    given = parser.parse_args(arguments)
    suites = list(SUITES) if given.suites == "all" else given.suites.split(",")
    if unknown := [name for name in suites if name not in SUITES]:
        raise UserError(f"no suite {unknown[0]!r}; there are {', '.join(SUITES)}")
    if (
        min(given.num_classes, given.embedding_size, given.rounds, *given.batch_size) < 1
        or not 0 < given.sample_ratio <= 1
    ):
        raise UserError("sizes must be above 0, and sample_ratio above 0 and at most 1")
    try:
        given.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the output folder {given.output}: {error.strerror}") from error

    base = Case(
        "plsc", "plsc", given.num_classes, given.embedding_size, given.batch_size[0], given.sample_ratio
    )
    processor = f"{default_threads()} thread(s) of {Cpu().description()}"
    tables: dict[str, list[Result]] = {}
    for suite in suites:
        for title, cases in SUITES[suite](base, given.batch_size).items():
            print(f"\n{title}, on {processor}\n\n{report.HEADER}", flush=True)
            rounds = [[measure(case, given.seconds) for case in cases] for _ in range(given.rounds)]
            results = tables[title] = list(map(Result.of_rounds, zip(*rounds, strict=True)))
            print(*(report.row(result, results[0]) for result in results), sep="\n", flush=True)
    plain = {title: [asdict(result) for result in results] for title, results in tables.items()}
    (given.output / "results.json").write_text(json.dumps(plain, indent=1))
    report.plot(tables, given.output / "plot.png")
    print(f"\nwrote {given.output / 'results.json'} and {given.output / 'plot.png'}")
    return int(any(result.note.startswith("failed") for results in tables.values() for result in results))


def _numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]
