"""`model.embed` of one image beside onnxruntime's own time: python benchmarks/embedding.py MODEL.onnx"""

import sys
import time
from pathlib import Path

import numpy as np

import plsc
from plsc.convert.onnx_files import open_session
from plsc.settings.values import sides


def main() -> None:
    model, session = plsc.load(sys.argv[1], mirror=False), open_session(Path(sys.argv[1]))
    image = np.random.default_rng(0).integers(
        256, size=(*sides(model.preprocessing.image_size), 3), dtype="u1"
    )
    feed = {session.get_inputs()[0].name: image.transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255}
    jobs = (lambda: model.embed([image]), lambda: session.run(None, feed))
    times = np.empty((30, len(jobs), 20))
    for turn, job, call in np.ndindex(times.shape):
        start = time.perf_counter()
        jobs[job]()
        times[turn, job, call] = time.perf_counter() - start
    ours, theirs = 1e3 * np.median(times[..., 10:], axis=2).T  # The other session's threads spin at first.
    print(f"embed {np.median(ours):.2f} ms, onnxruntime {np.median(theirs):.2f} ms")
    print(f"median ratio {np.median(ours / theirs):.2f}")


if __name__ == "__main__":
    main()
