"""`plsc validation`."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from itertools import product
from typing import Annotated, Any

from pydantic import Field

from plsc.checkpoint import migration
from plsc.commands.model_flags import (
    add_hint_flags,
    add_model_flags,
    hints_of,
    landmarks_of,
    open_model,
    say_which,
)
from plsc.commands.output_files import check_replaceable
from plsc.commands.parser import add_setting, command_parser, path, typed
from plsc.data import open_dataset
from plsc.data.merging import merged
from plsc.distributed import job
from plsc.drafts import replacing
from plsc.errors import UserError
from plsc.evaluation import mislabelled, open_target
from plsc.models.loading import load
from plsc.models.model import Model


def main(arguments: Sequence[str]) -> None:
    flags = _parse(arguments)
    command = _report_mislabelled if flags.mislabelled_report else _score
    if not flags.json:
        command(flags)
        return
    with _silenced_stdout():
        summary = command(flags)
    if job.rank() == 0:
        print(json.dumps(summary))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = command_parser("validation")
    add_model_flags(parser)
    add = parser.add_argument
    add_setting(parser, "data_dir", help="The folder in which the names in --val_targets are looked up.")
    add_setting(parser, "val_targets", Field(min_length=1))
    add_setting(parser, "fars")
    add_setting(parser, "top_k", Field(min_length=1))
    add(
        "--gallery_model",
        type=path,
        metavar="OLD",
        help="A second model, which embeds the gallery or the first image of each pair.",
    )
    add("--plot_dir", type=path, metavar="DIR", help="Write ROC curves and score histograms to this folder.")
    add(
        "--report",
        type=path,
        metavar="OUT.html",
        help="Write an HTML report with the scores, the curves and the worst pairs.",
    )
    add("--json", action="store_true", help="Print the scores as one JSON object, and nothing else.")
    group = parser.add_argument_group("Mislabelled images", "Here --data_dir is the training set.")
    add = group.add_argument
    add(
        "--mislabelled_report",
        type=path,
        metavar="OUT.csv",
        help="List the training images that may be mislabelled, instead of scoring.",
    )
    add(
        "--max_angle",
        type=typed(Annotated[float, Field(gt=0, le=180)]),
        default=75.0,
        help="List the images that are more than this many degrees from their class centre. Default: 75.",
    )
    add_setting(group, "label_file", help="The training set's label list, if it is not label.txt.")
    add("--merge_classes", type=path, metavar="PAIRS.csv", help="The file of merged classes, as in training.")
    add_setting(parser, "is_bin", help=argparse.SUPPRESS)
    add_hint_flags(parser)
    return parser.parse_args(arguments)


def _score(flags: argparse.Namespace) -> dict[str, Any]:
    if flags.label_file or flags.merge_classes:
        raise UserError(
            "--label_file and --merge_classes are for --mislabelled_report. To score a list, give it as "
            "--val_targets, and the folder that its paths start from as --data_dir"
        )
    model = open_model(flags)
    targets = {name: open_target(flags.data_dir, name, hints_of(flags)) for name in flags.val_targets}
    # What is added to a set's name, the probes' model, and the gallery's if that is another.
    sides: list[tuple[str, Model, Model | None]] = [("", model, None)]
    if flags.gallery_model:
        old = load(flags.gallery_model, device=flags.device, mirror=flags.mirror, batch_size=flags.batch_size)
        sides = [("", model, old), (", old against old", old, None), (", new against new", model, None)]
    asked = {"fars": tuple(flags.fars), "top_k": tuple(flags.top_k), "landmarks": landmarks_of(flags)}
    scorings = {
        name + ending: (target, own.embedder, own.options(other, progress=True, **asked))
        for (name, target), (ending, own, other) in product(targets.items(), sides)
    }
    if flags.plot_dir:
        from plsc.evaluation.plots import is_plot, plot_file, save_plots

        for name, kind in product(scorings, ("scores", "roc")):
            check_replaceable(plot_file(flags.plot_dir, name, kind), ".png", is_plot)
    if flags.report:
        from plsc.evaluation.report import is_report, render

        check_replaceable(flags.report, ".html", is_report)
    results = {}
    for name, (target, embedder, options) in scorings.items():
        result = target.evaluate(embedder, options)
        results[name] = result
        if job.rank() == 0:
            heading = f"{name}, new against old" if options.gallery_model else name
            print(f"{heading}:\n{result.describe()}", flush=True)
            if flags.plot_dir and result.details:
                save_plots(result.details, name, flags.plot_dir)
    if flags.report and job.rank() == 0:
        with replacing(flags.report) as scratch:
            page = render(str(model.source), model.embedder.image_size, results)
            scratch.write_text(page, encoding="utf-8", errors="backslashreplace")
        print(f"Wrote {flags.report}")
    say_which(model)
    return {name: result.summary for name, result in results.items()}


def _report_mislabelled(flags: argparse.Namespace) -> dict[str, Any]:
    if flags.report or flags.plot_dir or flags.gallery_model:
        raise UserError(
            "--mislabelled_report scores nothing, so it takes no --report, --plot_dir or --gallery_model"
        )
    if not flags.checkpoint_dir:
        raise UserError("--mislabelled_report needs --checkpoint_dir: an exported model has no class centres")
    model = open_model(flags)
    assert model.checkpoint
    rules = migration.rules_of(model.checkpoint)
    unset = {name: value for name, value in rules.items() if not getattr(flags, name)}
    hints = replace(hints_of(flags), **unset, asks=not rules)
    dataset = open_dataset(flags.data_dir, flags.label_file, hints=hints)
    if flags.merge_classes:
        dataset, _ = merged(dataset, flags.merge_classes)
    options = model.options(progress=True, landmarks=landmarks_of(flags))
    file = flags.mislabelled_report
    check_replaceable(file, ".csv", mislabelled.is_report)
    suspects, unchecked = mislabelled.find_suspects(
        model.checkpoint, dataset, model.embedder, options, flags.max_angle
    )
    if job.rank() > 0:
        return {}
    with replacing(file) as scratch:
        count = mislabelled.write_report(suspects, dataset, scratch)
    print(f"Wrote {file}: {count} of {len(dataset) - unchecked} images are suspect")
    if unchecked:
        print(f"Another {unchecked} images were not checked, because their classes were held out of training")
    say_which(model)
    return {"images": len(dataset) - unchecked, "suspects": count}


@contextmanager
def _silenced_stdout() -> Iterator[None]:
    """Silence the file descriptor as well, because Paddle's C++ code and a user's Layer may print too."""
    sys.stdout.flush()
    saved = os.dup(1)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved, 1)
            os.close(saved)
