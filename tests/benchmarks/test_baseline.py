"""The PyTorch baseline does the trainer's work: from the same start, it takes the same steps."""

import numpy as np
import pytest

import plsc
from benchmarks import inputs
from plsc.checkpoint import open_checkpoint
from plsc.kernels.head import reference
from plsc.settings import load_settings

pytestmark = pytest.mark.peers

CLASSES = 300
# In larger images, rounding would put some input of a ReLU on the other side of zero.
SMALL = {
    "image_size": "8",
    "batch_size": "16",
    "embedding_size": "32",
    "num_workers": "0",
    "warmup_num": "0",
    "sample_ratio": "0.2",
}
ADAMW = {"optimizer": "adamw", "lr": "0.01", "weight_decay": "0.1"}
WORDS = {"center_momentum": "0", "center_lr_scale": "10", "images_per_visit": "4"}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The settings that start from one checkpoint."""
    folder = tmp_path_factory.mktemp("start")
    inputs.rendered.__wrapped__(folder / "data", CLASSES, 8, 1)
    flags = {**SMALL, "data_dir": str(folder / "data")}
    run = plsc.train("glyphs", **flags, train_num="1 step", lr=0, output=folder / "run")
    return {**flags, "pretrained": str(run.last), "pretrained_centers": "True", "center_init": "random"}


@pytest.mark.parametrize(
    ("form", "more"),
    [
        ("dense", {}),
        ("dense", {"loss": "ArcFace", "margin2": "0.5", "scale": "32", "margin3": "0", **ADAMW}),
        ("compiled", {"center_update": "sampled"}),
        ("compiled", {"center_update": "sampled", **WORDS}),
        ("compiled", {"center_update": "sampled", **ADAMW}),
    ],
)
def test_it_takes_the_trainers_steps(form, more, start, tmp_path, monkeypatch):
    import torch

    from benchmarks.baseline import head, training

    flags = {**start, **more, "train_num": "5 steps", "log_interval_step": "1"}
    records = []
    run = plsc.train("glyphs", **flags, output=tmp_path, on_log=records.append)

    settings = load_settings("glyphs", flags)
    losses = []

    def the_trainers_sample(classes, labels, ratio):
        sample = reference.sample(labels.numpy(), classes, ratio, settings.seed, len(losses), 1)
        return torch.from_numpy(np.sort(sample))

    monkeypatch.setattr(head, "draw", the_trainers_sample)
    network, centers = training.starting_point(settings)
    before = centers.numpy().copy()
    with torch.compiler.set_stance("force_eager"):
        for loss in training.steps(settings, form, network, centers):
            losses.append(loss.item())

    np.testing.assert_allclose(losses, [each["loss"] for each in records], rtol=1e-4)
    ours = open_checkpoint(run.last).centers()[:, 0]
    assert np.linalg.norm(centers.detach().numpy() - ours) < 1e-2 * np.linalg.norm(ours - before)


def test_its_sample_has_the_labels_and_the_right_size():
    import torch

    from benchmarks.baseline.head import draw

    labels = torch.tensor([999, 0, 500, 500])
    sample = draw(1000, labels, 0.1).tolist()
    assert sample == sorted(set(sample))
    assert len(sample) == 100
    assert {0, 500, 999} <= set(sample)
