"""`plsc benchmark`."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import paddle

from plsc import device
from plsc.commands.output_files import check_replaceable
from plsc.commands.parser import Parser, command_parser
from plsc.device.cpu import Cpu
from plsc.drafts import replacing
from plsc.errors import UserError
from plsc.evaluation.plots import is_drawn
from plsc.launcher import default_threads
from plsc.settings import load_settings
from plsc.timing import report
from plsc.timing.cases import GPU_RECIPES, SUITES, Case
from plsc.timing.runner import Result, measure

_RECIPES = "recipes"
_PLOT_WIDTH = 1210  # pixels


def main(arguments: Sequence[str]) -> int:
    given = _parser().parse_args(arguments)
    here = device.find(given.device)
    named = given.suites or (_RECIPES if given.recipes or here.kind == "GPU" else "head,updates")
    suites = list(SUITES) if named == "all" else named.split(",")
    if unknown := [name for name in suites if name not in (_RECIPES, *SUITES)]:
        raise UserError(f"no suite {unknown[0]!r}; there are {', '.join((_RECIPES, *SUITES))}")
    sizes = [given.num_classes, given.embedding_size, given.ranks, given.rounds, *(given.batch_size or ())]
    if any(size is not None and size < 1 for size in sizes) or not (
        given.sample_ratio is None or 0 < given.sample_ratio <= 1
    ):
        raise UserError("sizes must be above 0, and sample_ratio above 0 and at most 1")
    wanted = dict(
        table
        for name in suites
        for table in (_recipes(given, here) if name == _RECIPES else _suite(given, name))
    )
    try:
        given.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the output folder {given.output}: {error.strerror}") from error

    results_file = given.output / "results.json"
    plot_file = given.output / "plot.png"
    check_replaceable(results_file, ".json", _is_results)
    check_replaceable(plot_file, ".png", lambda file: is_drawn(file, _PLOT_WIDTH))

    tables: dict[str, list[Result]] = {}
    for title, cases in wanted.items():
        print(f"\n{title}\n", flush=True)
        rounds = [[measure(case, given.seconds) for case in cases] for _ in range(given.rounds)]
        tables[title] = list(map(Result.of_rounds, zip(*rounds, strict=True)))
        print(report.table(tables[title]), flush=True)
    plain = {title: [asdict(result) for result in results] for title, results in tables.items()}
    with replacing(results_file) as draft:
        draft.write_text(json.dumps(plain, indent=1))
    with replacing(plot_file) as draft:
        report.plot(tables, draft)
    print(f"\nwrote {results_file} and {plot_file}")
    return int(any(result.note.startswith("failed") for results in tables.values() for result in results))


def _is_results(file: Path) -> bool:
    try:
        results = [result for table in json.loads(file.read_bytes()).values() for result in table]
        return bool(results) and all("contender" in each["case"] and "note" in each for each in results)
    except (ValueError, TypeError, KeyError, AttributeError):
        return False


def _parser() -> Parser:
    parser = command_parser(
        "benchmark",
        "On a GPU it times the published recipes. On a CPU it compares the head with PyTorch. Run "
        "nothing else meanwhile.",
    )
    add = parser.add_argument
    add("--suites", help=f"The suites to run: {', '.join((_RECIPES, *SUITES))}, or all for every CPU suite.")
    add("--recipes", help=f"The names or files of the recipes to time. Default: {','.join(GPU_RECIPES)}.")
    add("--device", default="auto", choices=("auto", "cpu", "gpu"), help="The device for the recipes.")
    add("--ranks", type=int, help="The number of processes for the recipes. Default: one for each GPU.")
    usual = "Default: the recipe's, or"
    add("--num_classes", type=int, help=f"The number of classes. {usual} {Case.classes:,}.")
    add("--embedding_size", type=int, help=f"The number of dimensions. {usual} {Case.dim}.")
    add("--sample_ratio", type=float, help=f"The fraction of the classes to sample. {usual} {Case.ratio}.")
    add("--batch_size", type=_numbers, help=f"The batch size, or several for `head`. {usual} 128,512.")
    add("--seconds", type=float, default=4, help="How long each case is timed in a round. Default: 4.")
    add("--rounds", type=int, default=3, help="How many times each case is run. Default: 3.")
    add(
        "--output",
        type=Path,
        default=Path("output/benchmark"),
        help="The folder for results.json and plot.png. Default: output/benchmark.",
    )
    return parser


def _suite(given: argparse.Namespace, name: str) -> Iterator[tuple[str, list[Case]]]:
    batches = given.batch_size or [128, 512]
    sizes = {"classes": given.num_classes, "dim": given.embedding_size, "ratio": given.sample_ratio}
    base = replace(Case("plsc", "plsc", batch=batches[0]), **{key: n for key, n in sizes.items() if n})
    for title, cases in SUITES[name](base, batches).items():
        yield f"{title}, on {default_threads()} thread(s) of {Cpu().description()}", cases


def _recipes(given: argparse.Namespace, here: device.Device) -> Iterator[tuple[str, list[Case]]]:
    sizes = {name: getattr(given, name) for name in ("num_classes", "embedding_size", "sample_ratio")}
    sizes["batch_size"] = given.batch_size and given.batch_size[0]
    changed = {name: str(size) for name, size in sizes.items() if size}
    flags, ranks = (
        {**changed, "device": here.kind.lower(), "use_synthetic_dataset": "True"},
        given.ranks or here.count(),
    )
    cases = []
    for name in given.recipes.split(",") if given.recipes else GPU_RECIPES:
        load_settings(name, flags)  # which refuses a bad one before anything is timed
        recipe = str(Path(name).resolve()) if Path(name).is_file() else name
        cases.append(Case(Path(name).stem, "recipe", ranks=ranks, options={"recipe": recipe, "flags": flags}))
    changes = "".join(f", {name} {size}" for name, size in changed.items())
    yield f"Whole steps on {ranks} x {here.description()}, Paddle {paddle.__version__}{changes}", cases


def _numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]
