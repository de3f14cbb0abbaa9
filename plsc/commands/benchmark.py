"""`plsc benchmark`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import paddle

from plsc import device
from plsc.commands.output_files import check_replaceable
from plsc.commands.parser import Parser, command_parser
from plsc.drafts import locked, replacing
from plsc.errors import UserError
from plsc.settings import Layers
from plsc.settings.recipe import find_recipe
from plsc.timing import report
from plsc.timing.processes import Failed, in_own_process
from plsc.timing.recipes import GPU_RECIPES, time_recipe
from plsc.timing.report import Result

_CPU_RECIPES = ("quickstart",)
_SIZES = ("num_classes", "embedding_size", "sample_ratio", "batch_size")


def main(arguments: Sequence[str]) -> int:
    given = _parser().parse_args(arguments)
    here = device.find(given.device)
    ranks = here.count() if given.ranks is None else given.ranks
    if ranks < 1 or given.rounds < 1 or not given.seconds > 0:
        raise UserError("--ranks, --rounds and --seconds must be above 0")
    sizes = {name: getattr(given, name) for name in _SIZES if getattr(given, name) is not None}
    flags = {**sizes, "device": here.kind.lower(), "use_synthetic_dataset": "True", "holdout_share": "0"}
    usual = GPU_RECIPES if here.kind == "GPU" else _CPU_RECIPES
    recipes = usual if given.recipes is None else given.recipes.split(",")
    cases = [(recipe, _read(recipe, flags)) for recipe in recipes]
    results_file = given.output / "results.json"
    check_replaceable(results_file, ".json", _is_results)

    changes = "".join(f", {name} {size}" for name, size in sizes.items())
    title = f"Whole steps on {ranks} rank(s) of {here.description()}, Paddle {paddle.__version__}{changes}"
    print(f"{title}\n\n{report.HEADER}", flush=True)
    status = 0
    try:
        for recipe, layers in cases:
            rounds = [_measure(recipe, layers, ranks, given.seconds) for _ in range(given.rounds)]
            result = report.median_of(rounds)
            try:
                _record(results_file, title, result)
            finally:
                print(report.row(result), flush=True)
            status |= result.seconds is None
    except KeyboardInterrupt:
        print(f"plsc benchmark: interrupted; the rows above are in {results_file}", file=sys.stderr)
        return 130
    print(f"\nwrote {results_file}")
    return status


def _read(recipe: str, flags: dict[str, str]) -> Layers:
    """Refuses a bad recipe, and one whose sizes depend on its data."""
    if not recipe:
        raise UserError("--recipes has an empty name")
    find_recipe(recipe, "--recipes")
    Layers.read(recipe, {"num_classes": "1000", **flags})  # Any other mistake is raised here.
    try:
        layers = Layers.read(recipe, flags)
    except UserError:
        raise UserError(
            f"the recipe {recipe} takes its number of classes from the data; give --num_classes"
        ) from None
    if layers.settings.fit_to_data and not layers.has("batch_size"):
        raise UserError(f"the recipe {recipe} takes its batch size from the data; give --batch_size")
    return layers


def _record(file: Path, title: str, result: Result) -> None:
    with locked(file):
        check_replaceable(file, ".json", _is_results)
        tables = json.loads(file.read_bytes() or "{}") if file.exists() else {}
        tables.setdefault(title, []).append(asdict(result))
        with replacing(file) as draft:
            draft.write_text(json.dumps(tables, indent=1))


def _measure(recipe: str, layers: Layers, ranks: int, seconds: float) -> Result:
    try:
        return in_own_process(partial(time_recipe, recipe, layers, seconds, Path.cwd()), ranks).value
    except Failed as error:
        return Result(recipe, note=f"failed: {error}")


def _is_results(file: Path) -> bool:
    try:
        results = [result for table in json.loads(file.read_bytes()).values() for result in table]
        return bool(results) and all({"seconds", "peak_bytes", "note"} <= each.keys() for each in results)
    except (ValueError, TypeError, AttributeError):
        return False


def _parser() -> Parser:
    parser = command_parser(
        "benchmark", "It times whole steps of recipes on generated data. Run nothing else meanwhile."
    )
    add = parser.add_argument
    add(
        "--recipes",
        help=f"The names or files of the recipes, separated by commas. Default: {','.join(GPU_RECIPES)} on a "
        f"GPU, and {','.join(_CPU_RECIPES)} on a CPU.",
    )
    add("--device", default="auto", choices=("auto", "cpu", "gpu"), help="The device to time. Default: auto.")
    add("--ranks", type=int, help="The number of processes. Default: one for each GPU, or one on a CPU.")
    add("--num_classes", help="The number of classes. Default: the recipe's.")
    add("--embedding_size", help="The number of dimensions. Default: the recipe's.")
    add("--sample_ratio", help="The fraction of the classes to sample. Default: the recipe's.")
    add("--batch_size", help="The batch size of each rank. Default: the recipe's.")
    add("--seconds", type=float, default=4, help="How long each recipe is timed in a round. Default: 4.")
    add("--rounds", type=int, default=3, help="How many times each recipe is run. Default: 3.")
    add(
        "--output",
        type=Path,
        default=Path("output/benchmark"),
        help="The folder for results.json, to which the figures are added. Default: output/benchmark.",
    )
    return parser
