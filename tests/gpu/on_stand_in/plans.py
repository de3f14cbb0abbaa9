"""What a dry run plans for a GPU that is not there, beside what a run on one takes."""

import numpy as np
import pytest

from plsc import device, scope
from plsc.checkpoint.manifest import Progress
from plsc.data import Batch
from plsc.device.planned import PlannedGpu
from plsc.settings import load_settings
from plsc.training.program import TrainingProgram, plan
from plsc.training.schedule import Schedule
from tests.gpu.on_stand_in.steps import recipe_model

HEAD_ALONE = {
    "backbone": "tests.training.tiny_nets:LinearNet",
    "image_size": 4,
    "use_synthetic_dataset": True,
}


def planned(settings, classes):
    with device.planning_for(PlannedGpu(80, settings.amp_dtype if settings.fp16 else None)):
        return plan(settings, classes, None)


# The card remembers only its highest peak, so each case takes more than the one before.
@pytest.mark.parametrize(
    "choices",
    [
        {"num_classes": 100_000, "batch_size": 128},
        {"num_classes": 150_000, "batch_size": 1024, "sample_ratio": 0.3, "center_dtype": "bfloat16"},
        {
            "num_classes": 100_000,
            "batch_size": 256,
            "optimizer": "adamw",
            "accumulate_steps": 2,
            "sample_ratio": 0.3,
        },
        {"num_classes": 150_000, "batch_size": 1024, "sample_ratio": 1},
        {"num_classes": 200_000, "batch_size": 512, "sample_ratio": 0.5, "fp16": False},
        {
            "num_classes": 400_000,
            "batch_size": 2048,
            "embedding_size": 128,
            "sub_centers": 3,
            "sample_ratio": 0.2,
        },
        {"num_classes": 500_000, "batch_size": 128, "sample_ratio": 0.5, "grad_norm_clip": 5},
    ],
)
def test_the_heads_memory_is_within_a_tenth(choices, card):
    settings = load_settings(None, HEAD_ALONE | choices)
    labels = np.arange(settings.batch_size)
    batch = Batch(np.zeros((len(labels), 4, 4, 3), np.uint8), labels, labels, 0, 0)
    with scope.private(), card.leaving_out_kernels():
        program = TrainingProgram(settings, settings.num_classes, Schedule(settings, 1, 10**6, Progress()))
        for step in range(2):
            for part in range(settings.accumulate_steps):
                program.run(step, part, batch)
        program.close()
    wanted = planned(settings, settings.num_classes)[0].heads[0].bytes
    print(f"planned {wanted >> 20} MiB, allocated {card.peak_bytes() >> 20} MiB")
    assert wanted == pytest.approx(card.peak_bytes(), rel=0.1)


def test_a_recipe_gets_the_kernels_that_were_planned(card):
    with card.leaving_out_kernels():
        program, settings = recipe_model("ms1mv3_r50")
    found, _ = planned(settings, settings.num_classes // 8)
    assert (found.native, found.heads) == (program.plan.native, program.plan.heads)
