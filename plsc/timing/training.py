"""One whole training step, from JPEG files to the update, in the trainer and in PyTorch.

Both decode in the training process, and train FresResNet18 with ArcFace and momentum.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import plsc
from plsc.timing.backbone import torch_iresnet18
from plsc.timing.cases import Case

_PEOPLE, _SHOTS = 64, 8


def write_images(folder: Path, side: int) -> Path:
    random = np.random.default_rng(0)
    for person, shot in itertools.product(range(_PEOPLE), range(_SHOTS)):
        (folder / str(person)).mkdir(parents=True, exist_ok=True)
        blots = Image.fromarray(random.integers(256, size=(7, 7, 3), dtype=np.uint8))
        blots.resize((side, side)).save(folder / f"{person}/{shot}.jpg")
    return folder


def plsc_step(case: Case, folder: Path, side: int) -> Callable[[], Any]:
    plsc.init("cpu")
    from plsc.checkpoint.manifest import Progress
    from plsc.data import Loader, open_dataset
    from plsc.settings import load_settings
    from plsc.training.program import TrainingProgram
    from plsc.training.schedule import Schedule

    given = {"backbone": "FresResNet18", "image_size": side, "data_dir": folder, "fp16": False}
    given |= {"embedding_size": case.dim, "batch_size": case.batch, "sample_ratio": case.ratio}
    settings, data = (
        load_settings(None, {name: str(value) for name, value in given.items()}),
        open_dataset(folder),
    )
    model = TrainingProgram(settings, case.classes, Schedule(settings, 1, len(data), Progress()))
    batches, steps = Loader(data, case.batch, 0, 1, image_size=side).batches(raw=True), itertools.count()
    model.batch.put(next(batches))
    return lambda: model.run(next(steps), 0, next(batches))


def torch_step(case: Case, folder: Path, side: int) -> Callable[[], Any]:
    import torch

    from plsc.timing import peers

    files, random = sorted(folder.glob("*/*")), np.random.default_rng(0)
    network, head = torch_iresnet18(side, case.dim), peers.RowsHead(case.classes, case.dim, case.sample)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, peers.MOMENTUM, weight_decay=peers.WEIGHT_DECAY)

    def step() -> None:
        chosen = [files[number] for number in random.choice(len(files), case.batch, replace=False)]
        pixels = np.stack([np.asarray(Image.open(file)) for file in chosen])
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1
        optimizer.zero_grad()
        head.step(network(images), torch.tensor([int(file.parent.name) for file in chosen]))
        optimizer.step()

    return step
