import csv
import json

import numpy as np
import paddle
import pytest

import plsc
from plsc.backbones import Architecture
from plsc.checkpoint.manifest import Description, Progress, StandardInput
from plsc.checkpoint.saving import save_checkpoint
from plsc.commands import run
from plsc.data import open_dataset
from plsc.evaluation import mislabelled
from tests.backbones import reference
from tests.backbones.weights import random_weights
from tests.evaluation import direct

ARCHITECTURE = Architecture("SmallNet", 16, 8)
NAMES = ["007", "=1+1", 'O"Neil, J', "Zoë"]


def save_with_centers(output, weights, class_names, centers):
    plsc.init("cpu")
    static = paddle.static
    with static.program_guard(static.Program(), static.Program()), static.scope_guard(static.Scope()):
        head = plsc.LargeScaleClassifier(len(centers), 16, 1.0, sub_centers=centers.shape[1], kernels="graph")
        features = paddle.nn.Linear(16, 16)(static.data("x", [2, 16], "float32"))
        plsc.minimize(paddle.optimizer.Momentum(0.1), head(features, static.data("y", [2], "int64")))
        static.Executor(paddle.CPUPlace()).run(static.default_startup_program())
        head.store.assign(0, {"centers": np.float32(centers)})
        description = Description(
            architecture=ARCHITECTURE,
            preprocessing=StandardInput(mirror=False),
            progress=Progress(step=1),
            num_classes=len(centers),
        )
        save_checkpoint(output, description, weights, class_names=class_names, store=head.store)


@pytest.fixture
def angles(tmp_path, monkeypatch):
    """Each class's image 4 shows the next class and has a sub-centre to itself. Returns the true angles."""
    monkeypatch.setattr(mislabelled, "_CLASSES_AT_ONCE", 3)
    pixels = direct.noisy_views(4, 5, 8, noise=3)
    pixels[:, 4] = np.roll(pixels[:, 4], -1, axis=0)
    for person, view in np.ndindex(4, 5):
        direct.save_image(tmp_path / "data" / NAMES[person] / f"{view}.png", pixels[person, view])
    weights = random_weights(ARCHITECTURE)
    raw = reference.forward(
        "SmallNet", weights, pixels.reshape(20, 8, 8, 3).transpose(0, 3, 1, 2) / 127.5 - 1
    )
    embeddings = direct.unit(raw).reshape(4, 5, 16)
    clean = embeddings[:, :4].mean(axis=1)
    centers = np.stack([3 * embeddings[:, 4], -clean, 0.1 * clean], axis=1)
    save_with_centers(tmp_path / "run", weights, open_dataset(tmp_path / "data").class_names, centers)
    return np.degrees(np.arccos(np.einsum("pvd,pd->pv", embeddings, direct.unit(clean))))


def report(folder, *more):
    flags = ["--checkpoint_dir", folder / "run", "--data_dir", folder / "data", "--batch_size", 3, *more]
    assert run("validation", [*map(str, flags), f"--mislabelled_report={folder}/report.csv"]) == 0
    with open(folder / "report.csv", newline="", encoding="utf-8-sig") as text:
        return list(csv.DictReader(text))


def test_strays_are_listed_farthest_first_with_their_names_as_text(tmp_path, angles, capfd):
    rows = report(tmp_path, "--json")
    assert json.loads(capfd.readouterr().out) == {"images": 20, "suspects": 4}
    order = np.argsort(-angles[:, 4])
    assert [row["image"] for row in rows] == [f"{tmp_path}/data/{NAMES[p]}/4.png" for p in order]
    assert [row["class"] for row in rows] == [NAMES[p].replace("=", "'=") for p in order]
    np.testing.assert_allclose([float(row["angle"]) for row in rows], angles[order, 4], atol=0.01)
    assert {(row["nearest_sub_center"], row["dominant_sub_center"]) for row in rows} == {("0", "2")}


def test_max_angle_adds_images_that_are_nearest_the_dominant_centre_but_far(tmp_path, angles):
    limit = np.median(angles[:, :4])
    rows = report(tmp_path, "--max_angle", limit)
    assert len(rows) == 4 + 8 and {row["reason"] for row in rows} == {"far from dominant sub-centre"}


def test_classes_are_matched_by_name_and_broken_images_are_listed(tmp_path, angles, capfd):
    (tmp_path / "data/007").rename(tmp_path / "new")
    (tmp_path / "data/Zoë/1.png").write_bytes(b"")
    broken, *rows = report(tmp_path)
    assert (broken["class"], broken["reason"], broken["angle"]) == ("Zoë", "unreadable: empty file", "")
    np.testing.assert_allclose([float(row["angle"]) for row in rows], np.sort(angles[1:, 4])[::-1], atol=0.01)

    (tmp_path / "new").rename(tmp_path / "data/new")
    flags = [f"--checkpoint_dir={tmp_path}/run", f"--data_dir={tmp_path}/data"]
    assert run("validation", [*flags, f"--mislabelled_report={tmp_path}/report.csv"]) == 2
    assert "was not trained on its class 'new'" in capfd.readouterr().err
