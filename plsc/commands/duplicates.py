"""`plsc dataset duplicates`."""

import argparse
import logging
from typing import Annotated

from pydantic import Field

from plsc.commands.model_flags import add_model_flags, landmarks_of, open_model, say_which
from plsc.commands.output_files import check_replaceable
from plsc.commands.parser import Parser, path, typed
from plsc.data import Dataset
from plsc.distributed import job
from plsc.drafts import replacing
from plsc.errors import UserError
from plsc.evaluation.spreadsheet import write_table
from plsc.search import duplicates
from plsc.search.chance import pairs_beyond_chance
from plsc.search.near_pairs import near_pairs

log = logging.getLogger(__name__)


def add_flags(parser: Parser) -> None:
    add_model_flags(parser)
    cosine = typed(Annotated[float, Field(ge=-1, le=1)])
    parser.add_argument(
        "--threshold",
        type=cosine,
        help="List the pairs of classes whose mean embeddings have a cosine above this. Default: taken from "
        "how near the set's other classes come to each other.",
    )
    parser.add_argument(
        "--output",
        type=path,
        required=True,
        metavar="PAIRS.csv",
        help="The CSV file to write. An HTML page with pictures of the pairs is written beside it.",
    )


def find(dataset: Dataset, flags: argparse.Namespace) -> None:
    table = flags.output
    page = flags.output.with_suffix(".html")
    if table == page:
        raise UserError(f"--output {table} must be a .csv file; the page is written beside it")
    check_replaceable(page, ".html", duplicates.is_page)
    check_replaceable(table, ".csv", duplicates.is_unedited_table)
    model = open_model(flags)
    means, broken = duplicates.class_means(
        dataset, model.embedder, model.options(landmarks=landmarks_of(flags))
    )
    if not means.any():
        example = f"; {broken[0]}" if broken else ""
        raise UserError(f"no image could be embedded{example}")
    if job.rank() > 0:
        return
    if broken:
        log.warning(f"{len(broken):,} broken image(s) were left out, such as {broken[0]}")
    if flags.threshold is None:
        pairs, cosines, threshold = pairs_beyond_chance(means)
        print(f"Took the threshold {threshold} from this set's own cosines; --threshold sets another")
    else:
        pairs, cosines = near_pairs(means, flags.threshold)
    names = dataset.class_names
    rows = (
        (names[a], names[b], round(cosine, 4))
        for (a, b), cosine in zip(pairs.tolist(), cosines.tolist(), strict=True)
    )
    check_replaceable(table, ".csv", duplicates.is_unedited_table)  # Somebody may have edited it by now.
    with replacing(table) as scratch:
        write_table(scratch, duplicates.COLUMNS, rows)
    with replacing(page) as scratch:
        scratch.write_text(
            duplicates.page(dataset, pairs, cosines), encoding="utf-8", errors="backslashreplace"
        )
    print(f"Wrote {table} and {page}: {len(pairs):,} pair(s) among {len(means):,} classes")
    say_which(model)
