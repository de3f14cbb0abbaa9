"""Steps of a published recipe at a small size, recorded so that PyTorch can repeat them.

Under the launcher: `beside_arcface_torch.py RECIPE STEPS FOLDER`. Each rank writes its batches there.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

import plsc
from plsc import scope
from plsc.backbones.vit import PatchMasking
from plsc.checkpoint import open_checkpoint
from plsc.convert.to_torch import state_dict_of
from plsc.distributed import job
from plsc.kernels.head import reference
from plsc.step.feeding import StagedBatch
from plsc.training.program import TrainingProgram

CLASSES = 200
BATCH = 8
SMALL = {"embedding_size": 32, "use_synthetic_dataset": True, "num_classes": CLASSES, "batch_size": BATCH}
SMALL |= {"fp16": False, "num_workers": 0, "log_interval_step": 1, "do_validation_while_train": False}
IRESNET = {"backbone": "FresResNet18", "image_size": 16}
# Stochastic depth is left out, since the two would draw differently.
VIT = {"backbone": "ViT_tiny", "image_size": 27, "dropout": 0}


def mask_noise(shape):
    return np.random.default_rng(0).random(shape, np.float32)


def record(recipe, steps, folder):
    """Returns the weights before and after, each run's batch and sample, and the losses."""
    batches = []
    start = {}
    put = StagedBatch.put
    feed = StagedBatch.feed
    queue = TrainingProgram.start

    def keeping(method):
        def kept(staged, batch):
            batches.append((batch.images.copy(), batch.labels.copy()))
            return method(staged, batch)

        return kept

    def starting(model, *arguments):
        if not start:
            store = model.head.store
            own = store.current(store.classes.start, store.classes.stop)["centers"][:, 0]
            start.update(weights=model.saved_tensors()[0], centers=np.concatenate(job.all_gather_array(own)))
            start["token"] = scope.read("mask_token") if "vit" in recipe else np.zeros(0)
        queue(model, *arguments)

    length = {"train_unit": "step", "train_num": steps, "warmup_num": steps // 5 if "vit" in recipe else 0}
    records = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StagedBatch, "put", keeping(put))
        patch.setattr(StagedBatch, "feed", keeping(feed))
        patch.setattr(TrainingProgram, "start", starting)
        patch.setattr(PatchMasking, "noise", staticmethod(lambda shape: paddle.assign(mask_noise(shape))))
        network = VIT if "vit" in recipe else IRESNET
        run = plsc.train(recipe, **SMALL, **network, **length, on_log=records.append, output=folder / "run")
    checkpoint = open_checkpoint(run.last)
    settings = checkpoint.settings
    runs = steps * settings["accumulate_steps"]
    images, labels = (
        np.stack(job.all_gather_array(np.stack(each[:runs]))) for each in zip(*batches, strict=True)
    )
    ratio = settings["sample_ratio"]
    seed = settings["seed"]
    ranks = job.world_size()
    samples = [reference.sample(labels[:, at].ravel(), CLASSES, ratio, seed, at, ranks) for at in range(runs)]
    centers = np.concatenate([tables["centers"][:, 0] for _, tables in checkpoint.tables(range(CLASSES))])
    before = state_dict_of(checkpoint.architecture, start["weights"]) | {"centers": start["centers"]}
    after = state_dict_of(checkpoint.architecture, checkpoint.backbone_weights()) | {"centers": centers}
    if "vit" in recipe:
        before["mask_token"] = start["token"][None, None]
        after["mask_token"] = checkpoint.manifest.state.read(checkpoint.path)["mask_token"][None, None]
    return {
        **{"before": before, "after": after, "losses": [each["loss"] for each in records]},
        **{"images": images, "labels": labels, "samples": samples},  # The first two are [ranks, runs, batch].
        **{"warmup": length["warmup_num"], "noise": mask_noise([BATCH, 9])},
    }


if __name__ == "__main__":
    paddle.enable_static()
    recorded = record(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
    if job.rank() == 0:
        Path(sys.argv[3], "recorded.pickle").write_bytes(pickle.dumps(recorded))
