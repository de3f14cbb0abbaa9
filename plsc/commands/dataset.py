"""`plsc dataset`."""

import argparse
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from plsc.commands import duplicates
from plsc.commands.model_flags import add_hint_flags, add_landmarks_flag, hints_of, landmarks_of
from plsc.commands.output_files import check_replaceable
from plsc.commands.parser import Parser, add_action, add_setting, command_parser, path, typed
from plsc.data import PairSet, open_dataset
from plsc.data.dataset import StoredDataset
from plsc.data.images.alignment import warn_of_whole_photos
from plsc.data.inspection import inspect_dataset, inspect_pairs, is_contact_sheet, write_contact_sheet
from plsc.data.opening import refuse_unused, reporting_files, why_not_for_training
from plsc.data.packing import pack_dataset, pack_pairs
from plsc.data.validation_sets import holds_pairs, read_pairs
from plsc.errors import UserError
from plsc.glyphs.packages import PROBES, Typeface
from plsc.glyphs.sets import KINDS, write_set
from plsc.settings import default
from plsc.settings.values import Paths, as_paths

log = logging.getLogger(__name__)

_PRINTED_BROKEN = 20


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("dataset")
    actions = parser.add_subparsers(dest="action", required=True, parser_class=Parser)
    inspect = add_action(actions, "inspect", "Count the images and classes, and find unreadable images.")
    pack = add_action(actions, "pack", "Write a training set as RecordIO, or a pair list as a .bin file.")
    twice = add_action(actions, "duplicates", "List the pairs of classes that seem to be one identity.")
    for action in (inspect, pack, twice):
        action.add_argument(
            "paths", nargs="*", metavar="PATH", help="One or more datasets, or one verification set."
        )
        action.add_argument(
            "--label_file",
            type=typed(Paths),
            action="extend",
            help="The label list, if it is not label.txt. Repeat it for each PATH, or for each list.",
        )
        add_setting(action, "data_dir", help="For a list of pairs, the folder that its paths start from.")
        add_hint_flags(action)
    duplicates.add_flags(twice)
    for action in (inspect, pack):
        add_landmarks_flag(action)
        add_setting(
            action, "image_size", help="With --landmarks, the size of the aligned faces. Default: 112."
        )
    inspect.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    inspect.add_argument("--sample", type=int, metavar="N", help="Decode only N images, spread evenly.")
    inspect.add_argument(
        "--contact_sheet",
        type=path,
        metavar="PICTURE",
        help="Write a grid of sample images, with a row for each class, to this image file.",
    )
    pack.add_argument("--output_dir", type=path, required=True, help="The folder to write to.")
    pack.add_argument(
        "--max_broken_share",
        type=float,
        default=default("max_broken_share"),
        help="Stop if the fraction of unreadable images exceeds this. Default: %(default)s.",
    )
    _add_drawing(actions)
    options = parser.parse_args(arguments)
    if options.action in KINDS:
        return _draw(options)
    if not options.paths and len(options.landmarks) > 1:
        options.paths = options.landmarks.pop()  # The flag has taken the path that follows its files.
    if not options.paths:
        parser.error("the following arguments are required: PATH")
    source = _open(options)
    if options.action == "duplicates":
        if isinstance(source, PairSet):
            raise UserError(f"{options.paths[0]} is a list of pairs, which has no classes")
        return duplicates.find(source, options)
    if landmarks := landmarks_of(options):
        faces = landmarks.aligned(source.images, options.image_size)
        if isinstance(source, PairSet):
            source = replace(source, images=faces)
        else:
            source.images = faces
    warn_of_whole_photos(source.images)
    if options.action == "inspect":
        _inspect(source, options)
    else:
        _pack(source, options)


def _add_drawing(actions: Any) -> None:
    for name, meaning in (
        ("glyphs", "Render a dataset of 40,000 Han and Hangul characters from the installed fonts."),
        ("words", "Render a dataset of a million words from the installed fonts and word lists."),
    ):
        add = add_action(actions, name, meaning).add_argument
        add("--output_dir", type=path, required=True, help="The folder to write to.")
        add(
            "--probe_fonts",
            type=path,
            nargs="+",
            metavar="FONT",
            help="Font files for the probe images, in place of the three default typefaces.",
        )
        add(
            "--root",
            type=path,
            default=Path("/"),
            help="The folder in which the Debian packages were unpacked, if they are not installed.",
        )


def _draw(options: argparse.Namespace) -> None:
    for font in options.probe_fonts or ():
        if not font.is_file():
            raise UserError(f"--probe_fonts: {font} is not a file")
    probes = [Typeface("", (str(font.absolute()),)) for font in options.probe_fonts or ()] or PROBES
    for folder, text in write_set(KINDS[options.action], options.root, probes, options.output_dir).items():
        place = options.output_dir / folder
        print(f"Wrote {len(text.images):,} images of {len(text.labels):,} classes to {place}")


def _open(options: argparse.Namespace) -> StoredDataset | PairSet:
    paths: list[str] = []
    for text in options.paths:
        # Training takes its folders as one comma-separated value, so that spelling works here too.
        paths += [text] if path(text).exists() else text.split(",")
    hints = hints_of(options)
    with reporting_files():
        pair_files = [each for each in as_paths(paths) if not options.label_file and holds_pairs(each, hints)]
    if not pair_files:
        if options.data_dir:
            raise UserError(
                "--data_dir is for a list of pairs; give the folder as PATH, and the list as --label_file"
            )
        dataset = open_dataset(paths, options.label_file, hints=hints)
        refuse_unused(hints, dataset)
        if problem := why_not_for_training(dataset):
            log.warning(problem)
        return dataset
    if len(paths) > 1:
        raise UserError(f"{pair_files[0]} is a verification set; give it alone")
    return read_pairs(pair_files[0], pair_files[0].stem, as_paths(options.data_dir), hints)


def _inspect(source: StoredDataset | PairSet, options: argparse.Namespace) -> None:
    if options.sample is not None and options.sample < 1:
        raise UserError(f"--sample must be 1 or more, not {options.sample}")
    if options.contact_sheet:
        check_replaceable(
            options.contact_sheet, options.contact_sheet.suffix.lower() or ".png", is_contact_sheet
        )
        write_contact_sheet(source, options.contact_sheet)
    if isinstance(source, PairSet):
        report = inspect_pairs(source, options.sample)
    else:
        report = inspect_dataset(source, options.sample)
    if options.json:
        print(json.dumps(report))
        return
    broken = report.pop("broken_images")
    report.pop("left_out", None)  # A warning has said it.
    for name, value in report.items():
        if isinstance(value, dict):
            shown = "   ".join(f"{key}: {count:,}" for key, count in value.items())
        elif isinstance(value, str):
            shown = value
        else:
            shown = f"{value:,}"
        print(f"{name.replace('_', ' '):<18}{shown}")
    for message in broken[:_PRINTED_BROKEN]:
        print(f"  {message}")
    if len(broken) > _PRINTED_BROKEN:
        print(f"  and {len(broken) - _PRINTED_BROKEN:,} more; --json lists them all")


def _pack(source: StoredDataset | PairSet, options: argparse.Namespace) -> None:
    if isinstance(source, PairSet):
        print(f"Wrote {len(source.same):,} pairs to {pack_pairs(source, options.output_dir)}")
        return
    written = pack_dataset(source, options.output_dir, options.max_broken_share)
    skipped = f", leaving out {len(source) - written:,} broken" if written < len(source) else ""
    print(f"Wrote {written:,} images of {source.num_classes:,} classes to {options.output_dir}{skipped}")
