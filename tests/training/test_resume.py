import resource
import shutil

import numpy as np
import pytest

from plsc.checkpoint import open_checkpoint, saving
from plsc.checkpoint.files import TensorFile
from tests.training.runs import (
    assert_same_weights,
    history,
    metrics,
    saved_steps,
    tensor_files,
    train,
    weights,
)

STATEFUL = {
    "num_classes": 23,
    "batch_size": 40,  # Eleven batches an epoch.
    "dropout": 0.3,
    "random_crop": 0.3,
    "color_jitter": 0.3,
    "fp16": True,
    "init_loss_scaling": 2,
    "incr_every_n_steps": 5,
    "lr_schedule": "cosine",
    "train_num": 30,
    "log_interval_step": 4,
    "save_interval_step": 13,
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), save_interval_step=4)


@pytest.fixture
def output(finished, tmp_path):
    """A run that has checkpoints of steps 4, 8 and 12."""
    return shutil.copytree(finished, tmp_path / "run")


def error_line(capsys):
    (line,) = (line for line in capsys.readouterr().err.splitlines() if ": warning: " not in line)
    return line


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    "settings",
    [
        {"num_classes": 203, "batch_size": 8, "sample_ratio": 0.1},
        {"kernels": "graph", "loss": "AdaFace", "optimizer": "sgdw", "sub_centers": 2, "num_workers": 1},
        {
            "optimizer": "adamw",
            "center_update": "sampled",
            "lr": 0.1,
            "accumulate_steps": 2,
            "grad_norm_clip": 1,
        },
        {"optimizer": "adamw", "lr": 0.1, "num_classes": 203, "batch_size": 8, "sample_ratio": 0.1},
        {"center_dtype": "bfloat16", "use_nesterov": True},
    ],
    ids=["lazy", "adaface", "adamw", "lazy adamw", "bfloat16"],
)
def test_a_resume_in_mid_epoch_is_bit_identical(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(saving, "PART_BYTES", 1000)
    settings = {**STATEFUL, **settings, "resume": True}
    unbroken = train(tmp_path / "unbroken", **settings)
    assert metrics(unbroken)[-1]["loss_scale"] > 2

    broken = shutil.copytree(unbroken, tmp_path / "broken", ignore=shutil.ignore_patterns("*026", "*030"))
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 31, "lo')
    train(broken, **settings)
    assert tensor_files(broken) == tensor_files(unbroken)
    assert history(broken) == history(unbroken)
    assert [record["step"] for record in metrics(broken)] == [4, 8, 12, 16, 20, 24, 28, 30]


@pytest.mark.parametrize(
    "change",
    [
        {"center_update": "dense"},
        {"center_update": "sparse_momentum", "fp16": True},
        {"kernels": "graph"},
    ],
)
def test_a_resume_in_another_exact_mode_trains_on_alike(finished, output, change):
    shutil.rmtree(output / "step-00000012")
    train(output, resume=True, **change)
    assert_same_weights(output, finished, 1e-4)


def test_a_resume_carries_centres_and_momentum_through_sampled_and_bfloat16(finished, output, monkeypatch):
    monkeypatch.setenv("TINY_NET_POISON", "nan")
    train(output, resume=True, train_num=13, center_update="sampled")
    assert_same_weights(output, finished)
    for step, dtype in ((14, "bfloat16"), (15, "float32")):
        train(output, resume=True, train_num=step, center_dtype=dtype)
        for name in ("centers", "momentum"):
            np.testing.assert_allclose(weights(output)[name], weights(finished)[name], rtol=2**-7)


def test_a_damaged_checkpoint_is_reported_kept_and_passed_over(finished, output, capsys):
    flip_last_byte(output / "step-00000012/centers-0000000000.safetensors")
    (output / "step-00000008/manifest.json").write_text("{")
    train(output, resume=True, save_interval_step=4)
    first, second = capsys.readouterr().err.splitlines()
    assert "step-00000012 is damaged: centers-0000000000.safetensors" in first
    assert "step-00000008 is damaged: manifest.json" in second
    assert (tensor_files(output), history(output)) == (tensor_files(finished), history(finished))
    assert len(list(output.glob("damaged-step-*"))) == 2


def test_a_run_with_only_damaged_checkpoints_is_not_started_over(finished, output, capsys):
    for state in output.glob("step-*/state.safetensors"):
        state.unlink()
    train(output, 2, resume=True)
    assert "state.safetensors is missing, and no earlier one is intact" in error_line(capsys)
    assert (saved_steps(output), history(output)) == ([4, 8, 12], history(finished))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resume": False}, "already holds a run"),
        ({"backbone": "SmallNet"}, "backbone is SmallNet, but checkpoint"),
        ({"embedding_size": 16}, "embedding_size is 16, but"),
        ({"image_size": 8}, "image_size is 8, but"),
        ({"sub_centers": 3}, "sub_centers is 3, but"),
        ({"optimizer": "adamw"}, "optimizer is adamw, but"),
        ({"num_classes": 54}, "num_classes is 54, but"),
    ],
)
def test_a_conflict_is_refused_by_name_and_changes_nothing(finished, output, change, message, capsys):
    train(output, 2, **{"resume": True, "train_num": 20, **change})
    assert message in error_line(capsys)
    assert (saved_steps(output), history(output)) == ([4, 8, 12], history(finished))


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("backbone", lambda tensors: tensors.pop("norm._mean"), "lacks the tensor norm._mean"),
        ("backbone", lambda tensors: tensors.update({"out.bias": np.zeros(3)}), "out.bias of shape [3]"),
        ("state", lambda tensors: tensors.clear(), "lacks the tensor"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(output, file, edit, message, capsys):
    checkpoint = open_checkpoint(output)
    tensors = getattr(checkpoint.manifest, file).read(checkpoint.path)
    edit(tensors)
    setattr(checkpoint.manifest, file, TensorFile.write(checkpoint.path, file, tensors))
    checkpoint.manifest.write(checkpoint.path)
    train(output, 2, resume=True, train_num=20)
    assert message in error_line(capsys)


def test_checkpoint_dir_starts_a_new_output_and_is_then_outgrown(finished, tmp_path, capsys):
    branch = {"resume": True, "checkpoint_dir": finished / "step-00000008"}
    train(tmp_path, **branch, train_num=10)
    train(tmp_path, **branch)
    assert tensor_files(tmp_path) == tensor_files(finished)
    assert history(tmp_path) == history(finished)[8:]
    train(tmp_path, **branch)
    assert "already ended, at step 12" in capsys.readouterr().out
    train(finished, 2, **branch)
    assert "is older than" in error_line(capsys)


def test_a_disk_that_fills_during_a_save_leaves_earlier_checkpoints_whole(finished, output, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    largest = max(path.stat().st_size for path in output.glob("step-*/*"))
    (output / "metrics.jsonl").write_text("")
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest - 100, limits[1]))
    try:
        train(output, 2, resume=True, train_num=13, max_num_last_checkpoint=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot save step 13" in error_line(capsys)
    assert saved_steps(output) == [4, 8, 12] and not list(output.glob(".partial*"))
    assert tensor_files(output) == tensor_files(finished)


@pytest.mark.parametrize("fp16", [False, True])
def test_non_finite_steps_change_nothing_and_stop_the_run(finished, output, fp16, monkeypatch, capsys):
    monkeypatch.setenv("TINY_NET_POISON", "inf")
    settings = {"resume": True, "fp16": fp16, "save_interval_step": 1, "max_skipped_steps": 12}
    train(output, 1, **settings, train_num=100)
    assert "stopped at step 24: the loss or a gradient was not finite in 12 steps" in error_line(capsys)
    assert saved_steps(output) == [4, 8, 12]
    assert [metrics(output)[-1][key] for key in ("loss", "loss_scale", "skipped_steps")] == [None, 1, 11]

    train(output, **settings, train_num=15)
    assert "warning: the last 3 step(s) were not finite" in capsys.readouterr().err
    assert saved_steps(output) == [4, 8, 12, 15]
    assert_same_weights(output, finished)
