"""CVLface's verification sets: tables of `image`, `index` and `is_same`, in which two rows make a pair."""

from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from plsc.data.columns import ANSWER_HEADINGS, truth
from plsc.data.formats.pair_files import in_the_split, in_twos, pairs_of_images
from plsc.data.formats.parquet import image_column, image_in, reading
from plsc.data.hints import Hints
from plsc.data.images.sources import read_file
from plsc.data.pairs import Pair, PairSet
from plsc.errors import UserError


def is_cvlface(file: Path) -> bool:
    with reading(file):
        is_arrow = file.suffix.lower() == ".arrow"
        schema = pyarrow.ipc.open_stream(file).schema if is_arrow else pyarrow.parquet.read_schema(file)
    return bool(set(schema.names) & set(ANSWER_HEADINGS))


def read_cvlface(files: list[Path], name: str, hints: Hints) -> PairSet:
    with reading(files[0]):
        table = pyarrow.concat_tables(map(_table, files))
        table = table.sort_by("index") if "index" in table.schema.names else table
    texts = [field.name for field in table.schema if pyarrow.types.is_string(field.type)]
    cells = [[str(table[column][at]) for column in texts] for at in range(len(table))]
    table = table.filter(in_the_split(files[0], texts, range(len(texts)), cells, hints))
    answers = table[next(each for each in ANSWER_HEADINGS if each in table.schema.names)].to_pylist()
    rows = []
    for at, answer in enumerate(answers):
        is_same = truth(str(answer))
        if is_same is None:
            raise UserError(f"{files[0]} sample {at}: expected true or false for the pair, found {answer!r}")
        rows.append(Pair(f"{files[0]} sample {at}", [], is_same))
    if not rows:
        raise UserError(f"{files[0]} has no pairs")
    held = map(image_in, table[image_column(files[0], table.schema)].to_pylist())
    images = [read_file(files[0].parent / cell) if isinstance(cell, str) else cell for cell in held]
    return pairs_of_images(files[0], name, images, [pair.is_same for pair in in_twos(rows)])


def _table(file: Path) -> Any:
    if file.suffix.lower() == ".arrow":
        return pyarrow.ipc.open_stream(file).read_all()
    return pyarrow.parquet.ParquetFile(file).read()
