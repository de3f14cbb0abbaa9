"""`plsc search` in a gallery of a million images, in this checkout and in another.

python benchmarks/search_command.py MODEL.onnx FOLDER_OF_PHOTOS OTHER_CHECKOUT
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scoring import people

ROWS, ROUNDS = 1_000_000, 3


def seconds(checkout: Path, command: str, *flags: object) -> float:
    start, environment = time.perf_counter(), {**os.environ, "PYTHONPATH": str(checkout)}
    words = [sys.executable, checkout / f"tools/{command}.py", *flags]
    subprocess.run(list(map(str, words)), env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    model, photos, other = (Path(each).resolve() for each in sys.argv[1:])
    checkouts, flags = (
        (Path(__file__).resolve().parents[1], other),
        ("--onnx_file", model, "--image_path", photos),
    )
    with tempfile.TemporaryDirectory() as folder:
        gallery, output = Path(folder, "gallery.npz"), Path(folder, "matches.csv")
        seconds(other, "inference", *flags, "--output", gallery)
        paths = [f"people/{row // 10:06d}/{row % 10}.jpg" for row in range(ROWS)]
        np.savez(gallery, **{**np.load(gallery), "paths": paths, "embeddings": people(ROWS, 2.0)})
        asked = (*flags, "--gallery", gallery, "--top_k", 5, "--output", output)
        times = np.array([[seconds(each, "search", *asked) for each in checkouts] for _ in range(ROUNDS)])
    for checkout, spent in zip(checkouts, times.T, strict=True):
        print(f"{checkout}: {np.median(spent):.1f} s ({spent.min():.1f} to {spent.max():.1f})")
    print(f"median ratio {np.median(times[:, 0] / times[:, 1]):.2f}")


if __name__ == "__main__":
    main()
