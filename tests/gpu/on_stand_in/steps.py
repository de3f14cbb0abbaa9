"""Steps of the trainer's own program, and what the card does in them."""

import numpy as np
import paddle

from plsc import device
from plsc.backbones.blocks import ConvBackbone, ConvNorm
from plsc.checkpoint.manifest import Progress
from plsc.data import Batch
from plsc.distributed import job
from plsc.settings import Settings, load_settings
from plsc.training.program import TrainingProgram
from plsc.training.schedule import Schedule

CLASSES = 400
BATCH = 4
SIDE = 18


class Smallest(ConvBackbone):
    """A test can set `poison` so high that the forward pass overflows."""

    def __init__(self, embedding_size, image_size, data_format):
        super().__init__(
            [ConvNorm(3, 8, 3, data_format, stride=4)],
            8 * (image_size // 4) ** 2,
            embedding_size,
            0.0,
            data_format,
        )
        self.poison = self.create_parameter(
            [1], paddle.ParamAttr(trainable=False), default_initializer=paddle.nn.initializer.Constant(1)
        )

    def forward(self, image):
        return super().forward(image * self.poison)


def model_of(backbone, **choices):
    sizes = {"embedding_size": 16, "image_size": SIDE, "batch_size": BATCH, "warmup_num": 0, "scale": 8}
    settings = Settings.model_validate({"backbone": backbone, "init_loss_scaling": 8, **sizes, **choices})
    return TrainingProgram(settings, CLASSES, Schedule(settings, job.world_size(), 1000, Progress()))


def batch():
    pixels = np.random.default_rng(job.rank()).integers(256, size=(BATCH, SIDE, SIDE, 3), dtype=np.uint8)
    return Batch(pixels, np.arange(BATCH) * 99 + job.rank(), np.arange(BATCH), 0, 0)


def second_step(model):
    """Its outcome, and all that the card does from the end of the first to its own end."""
    model.batch.put(batch())
    model.run(0, 0, batch())
    device.current().take_log()
    outcome = model.run(1, 0, batch())
    assert not outcome.skipped
    return outcome, device.current().take_log()


def recipe_model(recipe):
    """One rank of a published recipe at its real shapes, with an eighth of its classes."""
    settings = load_settings(recipe, {"use_synthetic_dataset": "True"})
    return TrainingProgram(
        settings, settings.num_classes // 8, Schedule(settings, 1, 10**6, Progress())
    ), settings


def blank_batch(settings):
    numbers = np.arange(settings.batch_size)
    pixels = np.zeros((len(numbers), settings.image_size, settings.image_size, 3), np.uint8)
    return Batch(pixels, numbers, numbers, 0, 0)


def last_run_of_a_step(model, settings):
    """All that the card does in it."""
    for part in range(settings.accumulate_steps):
        device.current().take_log()
        assert not model.run(0, part, blank_batch(settings)).skipped
    return device.current().take_log()


def of_kind(log, kind):
    return [entry for entry in log if entry.kind == kind]


def kernels(log, name):
    """The dtype of each launch of this kernel."""
    return [entry.name.split()[-1] for entry in of_kind(log, "kernel") if entry.name.split()[0] == name]
