"""Every tensor of a user's Layer starts, trains and is saved as the Layer says."""

import json
import shutil
import zlib

import numpy as np
import pytest

from plsc.backbones import registry
from plsc.checkpoint import open_checkpoint
from plsc.checkpoint.manifest import Manifest
from plsc.commands import run
from plsc.errors import UserError
from tests.backbones.weights import random_images
from tests.training import own_layers
from tests.training.runs import assert_same_weights, history, metrics, saved_steps, train

pytestmark = pytest.mark.system

VALIDATED = {"do_validation_while_train": True, "validation_interval_step": 2, "batch_size": 100}


def named(layer):
    return f"{own_layers.__name__}:{layer}"


def test_the_constructors_values_are_the_start_values(tmp_path):
    saved = open_checkpoint(train(tmp_path, backbone=named("SetsItsWeights"), lr=0, train_num=3, **VALIDATED))
    expected = {
        "out.weight": own_layers.START,
        "out.bias": 1,
        "second.weight": 0.25,
        "third.weight": np.eye(8),
        "shift": np.arange(8),
    }
    for key, values in expected.items():
        assert (saved.backbone_weights()[key] == values).all(), key


# At the usual rate its outputs grow to 900, where float32 has no digits left for an error of 1e-4.
HIDDEN = {"backbone": named("HidesItsTensors"), "batch_size": 100, "lr": 0.05}


@pytest.fixture(scope="module")
def hidden(tmp_path_factory):
    return train(tmp_path_factory.mktemp("hidden"), train_num=5, **HIDDEN)


def test_tensors_outside_the_state_dict_train_and_survive_validation_and_a_resume(hidden, tmp_path):
    settings = {**HIDDEN, "resume": True, **VALIDATED}
    early = open_checkpoint(train(tmp_path, train_num=3, **settings)).backbone_weights()
    assert history(train(tmp_path, train_num=5, **settings)) == history(hidden)
    assert_same_weights(tmp_path, hidden)
    late = open_checkpoint(hidden).backbone_weights()
    assert late["calls"] == 5 and {
        "more.0.weight",
        "more.1.norm.0._mean",
        "normed.weight_v",
        "forward.0",
    } < set(late)
    assert {key for key in late if np.array_equal(early[key], late[key])} <= {"mixing", "normed.weight"}


def test_a_checkpoint_holds_the_network(hidden, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "import_own", lambda *_: pytest.fail("the Layer was imported"))
    checkpoint = open_checkpoint(hidden)
    images = random_images(3, 4)
    w = {key: value.astype("float64") for key, value in checkpoint.backbone_weights().items()}
    x = (images.reshape(3, -1) @ w["out.weight"] + w["out.bias"]) @ w["more.0.weight"] + w["more.0.bias"]
    mean, variance, scale, shift = (
        w[f"more.1.norm.0.{key}"] for key in ("_mean", "_variance", "weight", "bias")
    )
    x = ((x - mean) / np.sqrt(variance + 1e-5) * scale + shift) @ w["mixing"]
    direction = w["normed.weight_v"] / np.linalg.norm(w["normed.weight_v"], axis=1, keepdims=True)
    x = x @ (direction * w["normed.weight_g"][:, None]) + w["normed.bias"]
    np.testing.assert_allclose(checkpoint.embedder()(images), x @ w["forward.0"] + w["forward.1"], atol=1e-4)
    assert run("export", [f"--checkpoint_dir={hidden}", f"--output_dir={tmp_path}"]) == 0


def test_a_network_that_does_more_than_compute_is_not_run(hidden, tmp_path):
    folder = shutil.copytree(open_checkpoint(hidden).path, tmp_path / "theirs")
    content = (folder / "network.json").read_bytes().replace(b'"1.assign"', b'"1.print"')
    (folder / "network.json").write_bytes(content)
    manifest = Manifest.read(folder)
    manifest.network = manifest.network.model_copy(
        update={"size": len(content), "crc32": zlib.crc32(content)}
    )
    manifest.write(folder)
    with pytest.raises(UserError, match=r"not a pure computation|cannot read the checkpoint's network"):
        open_checkpoint(folder).embedder()


def test_a_layer_that_cannot_be_stored_is_run_only_when_named(tmp_path, capfd):
    train(tmp_path, backbone=named("CallsPython"), train_num=1)
    flags = [f"--checkpoint_dir={tmp_path}", "--val_targets=generated", "--batch_size=1200", "--json"]
    assert run("validation", flags) == 2
    assert f"give --backbone {named('CallsPython')}" in capfd.readouterr().err
    assert run("validation", [*flags, f"--backbone={named('CallsPython')}"]) == 0
    assert json.loads(capfd.readouterr().out)["generated"]["pairs"] == 1200


def test_a_layer_that_fails_in_evaluation_mode_is_refused_before_step_1(tmp_path, capsys):
    train(tmp_path / "a", 2, backbone=named("FailsInEvaluation"), **VALIDATED)
    assert "own_layers.py line" in capsys.readouterr().err and not (tmp_path / "a/metrics.jsonl").exists()
    assert saved_steps(train(tmp_path / "b", backbone=named("FailsInEvaluation"), train_num=2)) == [2]


@pytest.mark.parametrize(
    "settings",
    [{"backbone": named("Huge")}, {"backbone": "SmallNet", "image_size": 1024, "batch_size": 1000}],
)
def test_a_backbone_beyond_memory(settings, tmp_path, capsys):
    train(tmp_path, 2, **settings)
    (line,) = capsys.readouterr().err.splitlines()
    assert "memory" in line


def test_best_follows_a_run_that_was_copied(tmp_path, monkeypatch):
    settings = {"backbone": named("Blindable"), "resume": True, **VALIDATED}
    with monkeypatch.context() as patch:
        patch.setenv("BLIND", "")
        copy = shutil.copytree(train(tmp_path / "run", train_num=1, **settings), tmp_path / "copy")
    records = metrics(train(copy, train_num=2, **settings))
    first, second = (record["validation"]["generated"]["accuracy"] for record in records)
    assert second > first and open_checkpoint(copy / "best").step == 2
    assert saved_steps(copy) == [1, 2] and not list(copy.glob("former-best*"))
