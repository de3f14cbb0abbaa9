"""Opening a dataset for the first time, and one worker's batches."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import simplejpeg

from benchmarks import inputs
from benchmarks.harness import Case, floor, ours
from plsc.data import Augmentation, open_dataset
from plsc.data.loading.batches import BatchMaker
from plsc.timing.clock import median_seconds, seconds_of

BATCH = 128
IMAGES = 80 * BATCH
EVERY_AUGMENTATION = Augmentation(
    random_crop=0.1,
    color_jitter=0.2,
    low_resolution=0.2,
    rotation_jitter=10,
    scale_jitter=0.1,
    shear_jitter=10,
    shift_jitter=0.1,
)


def first_opening(source: Callable[[int, str], Path], count: int, layout: str) -> float:
    folder = source(count, layout)
    os.environ["PLSC_CACHE_DIR"] = os.path.abspath("empty")
    return seconds_of(lambda: open_dataset(folder))


def splitting_lines(count: int, layout: str) -> float:
    file = inputs.listed(count, layout) / ("train.idx" if layout == "RecordIO" else "label.txt")
    return seconds_of(lambda: [int(line.split()[1]) for line in file.read_text().splitlines()])


def reading(layout: str) -> float:
    (file,) = inputs.faces(IMAGES, layout).iterdir()
    return seconds_of(file.read_bytes)


def batch(layout: str, augmentation: Augmentation) -> float:
    maker = BatchMaker(open_dataset(inputs.faces(IMAGES, layout)).images, 0, augmentation)
    out = np.empty((BATCH, 112, 112, 3), np.uint8)
    random = np.random.default_rng(0)
    return median_seconds(lambda: maker.make(0, int(random.integers(IMAGES - BATCH)), out), 1)


def decoding() -> float:
    images = inputs.jpegs(BATCH, 112)
    return median_seconds(lambda: [simplejpeg.decode_jpeg(image).shape for image in images], 1)


def cases() -> Iterator[Case]:
    for layout in ("RecordIO", "label list"):
        for count in (10_000, 1_000_000):
            yield Case(
                f"First opening, {layout}, {count:,} images",
                [
                    ours(first_opening, inputs.listed, count, layout),
                    floor("Splitting the list's lines", splitting_lines, count, layout),
                ],
            )
    for layout in ("tar", "parquet"):
        contenders = [
            ours(first_opening, inputs.faces, IMAGES, layout),
            floor("Reading the file", reading, layout),
        ]
        yield Case(f"First opening, {layout}, {IMAGES:,} images", contenders)
    batches = {
        "RecordIO": ("RecordIO", Augmentation()),
        "RecordIO, with crop, colour, blur and jitter": ("RecordIO", EVERY_AUGMENTATION),
        "tar": ("tar", Augmentation()),
        "parquet, row groups of 100": ("parquet", Augmentation()),
        "parquet, one row group": ("parquet, one row group", Augmentation()),
    }
    for name, arguments in batches.items():
        yield Case(
            f"A batch of {BATCH}, {name}", [ours(batch, *arguments), floor("Decoding alone", decoding)]
        )
