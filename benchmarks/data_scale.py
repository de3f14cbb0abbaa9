"""Measure the data readers: `python benchmarks/data_scale.py open|decode|loader|feed`.

open    time and memory to open a RecordIO set and a label list of --records records and a tenth of that
decode  three JPEG libraries, and one worker's whole job against the fastest of them
loader  images a second that reach a rank
feed    the cores that eight H100s need with r50, from the processor time of a rank and its worker
"""

import argparse
import io
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import psutil
import simplejpeg
from PIL import Image

from plsc.data import Augmentation, Dataset, GeneratedIdentities, Loader, open_dataset
from plsc.data.formats import recordio
from plsc.data.loading.batches import BatchMaker
from plsc.settings import load_settings

IMAGES_PER_CLASS = 20
BATCH = 128
WANTED = 55_000  # images a second
ALL_AUGMENTATIONS = Augmentation(True, 0.1, 0.2, 0.2, 10, 0.1, 10, 0.1)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write_tiny_records(folder: Path, count: int) -> None:
    """Opening reads no image, so four bytes stand for each."""
    words = np.zeros((count, 9), "<u4")
    words[:, 0], words[:, 1], words[:, 4] = recordio.MAGIC, 28, np.arange(count)
    words[:, 3] = (np.arange(count) // IMAGES_PER_CLASS).astype("<f4").view("<u4")
    words.tofile(folder / "train.rec")
    with open(folder / "train.idx", "w") as idx:
        idx.writelines(f"{key}\t{36 * key}\n" for key in range(count))


def write_label_list(folder: Path, count: int) -> None:
    (folder / "images").mkdir()
    (folder / "images/00000000.jpg").touch()
    with open(folder / "label.txt", "w") as text:
        text.writelines(f"images/{key:08d}.jpg\t{key // IMAGES_PER_CLASS}\n" for key in range(count))


def measure_opening(scratch: Path, records: int, kinds: list[str]) -> None:
    print(
        f"{'set':<6}{'records':>12}{'first s':>9}{'later s':>9}{'shared B':>10}{'private B':>11}  (a record)"
    )
    for kind in kinds:
        for count in (records // 10, records):
            folder = scratch / f"{kind}{count}"
            folder.mkdir()
            os.environ["PLSC_CACHE_DIR"] = str(folder / "cache")
            (write_tiny_records if kind == "rec" else write_label_list)(folder, count)
            first = seconds(partial(open_dataset, folder))
            before, start = psutil.Process().memory_info(), time.perf_counter()
            dataset = open_dataset(folder)
            assert len(dataset) == count and dataset.fingerprint
            later, after = time.perf_counter() - start, psutil.Process().memory_info()
            private = (after.rss - after.shared - before.rss + before.shared) / count
            shared = sum(file.stat().st_size for file in folder.glob("cache/**/*.npy")) / count
            print(f"{kind:<6}{count:>12,}{first:>9.2f}{later:>9.3f}{shared:>10.1f}{private:>11.1f}")


def write_jpegs(folder: Path, source: Dataset, count: int) -> list[bytes]:
    """112x112 at quality 95, as in InsightFace's sets; repeated until too many to keep decoded."""
    pixels = source.images.load(np.arange(count) * len(source) // count, 112)
    jpegs = [simplejpeg.encode_jpeg(image, 95, colorsubsampling="420") for image in pixels]
    with open(folder / "train.rec", "wb") as rec:
        for key in range(20 * count):
            rec.write(
                recordio.frame(recordio.image_payload(key, key // IMAGES_PER_CLASS, jpegs[key % count]))
            )
    return jpegs


def measure_decoding(scratch: Path, source: Dataset) -> None:
    jpegs = write_jpegs(scratch, source, 8 * BATCH)
    images, out = open_dataset(scratch).images, np.empty((BATCH, 112, 112, 3), np.uint8)

    def bare(decode: Callable[[bytes], object]) -> None:
        for jpeg in jpegs:
            decode(jpeg)

    def worker(augmentation: Augmentation) -> None:
        for start in range(0, len(jpegs), BATCH):
            BatchMaker(images, 0, augmentation).make(0, start, out)

    jobs = {
        "simplejpeg": partial(bare, simplejpeg.decode_jpeg),
        "OpenCV": partial(bare, lambda jpeg: cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)),
        "Pillow": partial(bare, lambda jpeg: np.asarray(Image.open(io.BytesIO(jpeg)))),
        "worker, mirror": partial(worker, Augmentation()),
        "worker, all augmentations": partial(worker, ALL_AUGMENTATIONS),
    }
    times = np.median([[seconds(job) for job in jobs.values()] for _ in range(9)], axis=0)
    print(f"JPEGs of {np.mean(list(map(len, jpegs))):.0f} bytes")
    for name, spent in zip(jobs, times, strict=True):
        print(f"{name:<28}{len(jpegs) / spent:>8,.0f} images/s{times[:3].min() / spent:>7.2f}x")


def measure_loader(scratch: Path, source: Dataset) -> None:
    write_jpegs(scratch, source, 8 * BATCH)
    jitter = Augmentation(False, rotation_jitter=10, scale_jitter=0.1, shear_jitter=10, shift_jitter=0.1)
    for name, dataset, size, augmentation in (
        ("rec, 112x112, mirror", open_dataset(scratch), 112, Augmentation()),
        ("source, 32x32, jitter", source, 32, jitter),
        ("generated, 32x32, mirror", GeneratedIdentities(10**6), 32, Augmentation()),
    ):
        for workers in (0, 1):
            with Loader(
                dataset, BATCH, image_size=size, augmentation=augmentation, num_workers=workers
            ) as loader:
                batches, rates = loader.batches(), []
                next(batches)
                steps = min(loader.batches_per_epoch, 160)
                for _ in range(2):
                    spent = seconds(partial(sum, (len(batch.labels) for batch in islice(batches, steps))))
                    rates.append(f"{steps * BATCH / spent:>8,.0f}")
            print(f"{name:<26}{workers} worker(s){', then'.join(rates)} images/s")


def measure_feeding(scratch: Path, source: Dataset) -> None:
    jpegs = write_jpegs(scratch, source, 8 * BATCH)
    print(f"JPEGs of {np.mean(list(map(len, jpegs))):.0f} bytes")
    recipe = Augmentation.of(load_settings("ms1mv3_r50", {"data_dir": str(scratch)}))
    for name, augmentation in (
        ("the recipes' augmentation", recipe),
        ("every augmentation", ALL_AUGMENTATIONS),
    ):
        with Loader(open_dataset(scratch), BATCH, augmentation=augmentation, num_workers=1) as loader:
            batches = loader.batches(raw=True)
            next(batches)
            processes = [*psutil.Process().children(), psutil.Process()]
            before = np.array([sum(each.cpu_times()[:2]) for each in processes])
            images = sum(len(batch.labels) for batch in islice(batches, 800))
            worker, rank = (np.array([sum(each.cpu_times()[:2]) for each in processes]) - before) / images
        print(
            f"{name}: a worker makes {1 / worker:,.0f} images/s; {WANTED:,} a second take "
            f"{WANTED * worker:.1f} cores in workers and {WANTED * rank:.1f} in the ranks"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("open", "decode", "loader", "feed"))
    parser.add_argument("--records", type=int, default=10_000_000)
    parser.add_argument("--kinds", nargs="+", choices=("rec", "list"), default=["rec", "list"])
    parser.add_argument("--data_dir", help="the set to take pictures from (default: generated ones)")
    options = parser.parse_args()
    cv2.setNumThreads(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PLSC_CACHE_DIR"] = scratch
        if options.what == "open":
            measure_opening(Path(scratch), options.records, options.kinds)
            return
        source = open_dataset(options.data_dir) if options.data_dir else GeneratedIdentities(1000)
        measure = {"decode": measure_decoding, "loader": measure_loader, "feed": measure_feeding}[
            options.what
        ]
        measure(Path(scratch), source)


if __name__ == "__main__":
    main()
