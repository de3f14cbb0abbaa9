"""`Model.embed` of arrays, without mirroring, beside onnxruntime on input that is prepared already."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import plsc
from benchmarks import inputs
from benchmarks.baseline.scripts import open_session
from benchmarks.harness import Case, ours, peer
from plsc.settings.values import sides
from plsc.timing.clock import median_seconds

FACE_NET = "MobileFaceNet_128"


def in_plsc(source: Callable[[], Path], count: int) -> float:
    model = plsc.load(source(), mirror=False)
    shape = (count, *sides(model.preprocessing.image_size), 3)
    images = list(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    return median_seconds(lambda: model.embed(images), 1)


def in_onnxruntime(source: Callable[[], Path], count: int) -> float:
    session = open_session(source())
    (image,) = session.get_inputs()
    images = np.random.default_rng(0).uniform(-1, 1, (count, *image.shape[1:])).astype(np.float32)
    return median_seconds(lambda: session.run(None, {image.name: images}), 1)


def cases() -> Iterator[Case]:
    small = partial(inputs.onnx_file, "SmallNet", 32)
    face = partial(inputs.onnx_file, FACE_NET, 112)
    # Each model, and the same network as an ONNX file.
    models = {
        "SmallNet, ONNX": (small, small),
        "MobileFaceNet, ONNX": (face, face),
        "MobileFaceNet, Paddle export": (partial(inputs.exported, FACE_NET, 112, "paddle"), face),
        "MobileFaceNet, checkpoint": (partial(inputs.checkpoint, FACE_NET, 112), face),
        "MobileFaceNet, translated checkpoint": (inputs.translated, inputs.foreign_file),
    }
    for name, (model, file) in models.items():
        for count in (1, 64):
            contenders = [ours(in_plsc, model, count), peer("onnxruntime", in_onnxruntime, file, count)]
            yield Case(f"{name}, batch {count}", contenders)
