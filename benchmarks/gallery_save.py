"""The time and the extra memory of saving a large gallery, beside `np.save` of its numbers.

python benchmarks/gallery_save.py
"""

import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx.parser

import plsc

ROWS, SIZE, ROUNDS = 500_000, 192, 3
MODEL = f"""
    <ir_version: 8, opset_import: ["": 13]>
    pixels (float[N, 3, 8, 8] image) => (float[N, {SIZE}] embedding) {{ embedding = Flatten(image) }}"""


def seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(folder: Path) -> None:
    onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")
    model = plsc.load(folder / "model.onnx", preprocessing="insightface")
    random = np.random.default_rng(0)
    photo = random.integers(0, 256, (8, 8, 3), np.uint8)
    numbers = random.standard_normal((ROWS, SIZE), np.float32)
    file = folder / "gallery.npz"

    def write_numbers() -> None:
        with open(folder / "numbers.npy", "wb") as stream:
            np.save(stream, numbers)
            stream.flush()
            os.fsync(stream.fileno())

    def compare(title: str, work: Callable[[], None]) -> None:
        times = np.array([[seconds(work), seconds(write_numbers)] for _ in range(ROUNDS)])
        tracemalloc.start()
        work()
        memory = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        own, plain = np.median(times, axis=0)
        print(f"{title}: {own:.2f} s, {own / plain:.1f} times {plain:.2f} s; {memory / 2**20:.0f} MiB more")

    plsc.Gallery(model).save(file)
    names = [f"person{row // 5:06d}" for row in range(ROWS)]
    paths = [f"people/{name}/{row % 5}.jpg" for row, name in enumerate(names)]
    np.savez(file, **{**np.load(file), "identities": names, "paths": paths, "embeddings": numbers})
    gallery = plsc.Gallery.load(file, model)

    def add_one_and_save() -> None:
        gallery.add("ann", [photo])
        gallery.save(file)

    def load_add_one_and_save() -> None:
        loaded = plsc.Gallery.load(file, model)
        loaded.add("bob", [photo])
        loaded.save(file)

    compare("add one and save", add_one_and_save)
    compare("load, add one and save", load_add_one_and_save)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
