"""A checkpoint of each released format, written by a two-rank run. Never write these files again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import plsc
from plsc.backbones import Architecture
from plsc.checkpoint import open_checkpoint
from plsc.checkpoint.manifest import FORMAT_VERSION
from plsc.errors import UserError
from tests.people import write_people
from tests.training.runs import TINY, assert_same_weights, history, train, weights

KEPT = {version: Path(__file__).with_name(f"format-{version}") for version in range(1, FORMAT_VERSION + 1)}
SETTINGS = {"num_classes": 13, "sample_ratio": 0.4, "fp16": True, "sub_centers": 2, "resume": True}


def test_format_1_is_read_as_the_docs_describe_it():
    folder = KEPT[1] / "step-00000006"
    found = weights(KEPT[1])
    for rank, classes in enumerate((range(7), range(7, 13))):
        rows = load_file(folder / f"centers-{classes.start:010d}.safetensors")
        matrices = load_file(folder / f"shared-{rank:04d}.safetensors")["products"][rows["last_step"]]
        stored = [rows["centers"], rows["momentum"]]
        expected = np.einsum("cij,jckd->ickd", matrices.reshape(-1, 2, 2), stored)
        assert not np.allclose(expected, stored), "rows that lag are what is tested"
        np.testing.assert_allclose([found["centers"][classes], found["momentum"][classes]], expected, 1e-5)
    assert [*open_checkpoint(folder).class_names()] == [str(label) for label in range(13)]


@pytest.mark.parametrize("version", KEPT)
def test_every_format_resumes_whole(version, tmp_path, monkeypatch):
    output = shutil.copytree(KEPT[version], tmp_path / "run")
    kept = open_checkpoint(KEPT[version])
    # A non-finite step moves nothing, so the checkpoint after it shows what was loaded.
    with monkeypatch.context() as patch:
        patch.setenv("TINY_NET_POISON", "nan")
        loaded = open_checkpoint(train(output, **SETTINGS, train_num=kept.step + 1))
    assert_same_weights(loaded.path, kept.path)
    before, after = (checkpoint.manifest.state.read(checkpoint.path) for checkpoint in (kept, loaded))
    velocities = [name for name in before if "velocity" in name]
    assert velocities and all(np.array_equal(before[name], after[name]) for name in velocities)
    assert history(train(output, **SETTINGS, train_num=kept.step + 2))[-1][2] > 0


def test_folders_08_and_8_of_format_2_stay_two_classes(tmp_path):
    for person, label in enumerate(("08", "8", "9", "10", "011", "12")):
        write_people(tmp_path / "people" / label, [person], range(4), "{shot}.png", side=4)
    output = shutil.copytree(KEPT[1].with_name("format-2-padded-labels"), tmp_path / "run")
    names = [*open_checkpoint(output).class_names()]
    for step in (3, 4):
        settings = {
            "batch_size": 8,
            "sample_ratio": 1,
            "num_classes": None,
            "train_num": step,
            "resume": True,
        }
        run = plsc.train(**TINY | settings, data_dir=tmp_path / "people", output=output)
        assert [*open_checkpoint(run.last).class_names()] == names and len(names) == 6


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="upgrade plsc-static"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).with_name("backbones").iterdir()), ids=lambda f: f.stem
)
def test_the_backbones_keep_the_tensors_that_checkpoints_hold(file, fresh_program):
    """Each line of the file has a key, Paddle's name for the tensor, and its shape, as they were released."""
    tensors = Architecture(file.stem, 128, 112).build().state_dict()
    found = [f"{key} {value.name} {list(value.shape)}" for key, value in sorted(tensors.items())]
    assert found == file.read_text().splitlines()
