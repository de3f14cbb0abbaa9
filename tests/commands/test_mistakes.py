"""Ordinary mistakes, and machines that are not as they should be."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest

from plsc.commands import run
from plsc.device.cpu import Cpu
from plsc.evaluation import roc
from plsc.kernels import build
from tests.data.samples import write_tree
from tests.launching import ROOT, environment
from tests.training.runs import flags, history, train


def obey_file_modes():
    """Root gives up its right to ignore them."""
    for capability in (1, 2):
        ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)


@pytest.fixture
def locked(tmp_path):
    folder = tmp_path / "locked"
    folder.mkdir(mode=0)
    if subprocess.run(["ls", folder], preexec_fn=obey_file_modes, capture_output=True).returncode == 0:
        pytest.skip("file modes are not enforced here")
    yield folder
    folder.chmod(0o700)


def as_a_user(*words, **variables):
    command = [sys.executable, "-m", "plsc", *map(str, words)]
    options = {"env": environment(**variables), "preexec_fn": obey_file_modes, "cwd": ROOT}
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.system
@pytest.mark.parametrize(
    "words", ["export --output_dir . --checkpoint_dir", "dataset inspect", "train --config_file"]
)
def test_a_forbidden_path(locked, words):
    done = as_a_user(*words.split(), locked / "x")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and line.endswith("locked/x: Permission denied")


@pytest.mark.system
def test_auto_needs_neither_a_home_nor_a_cache(locked, tmp_path):
    done = as_a_user(
        "train",
        *flags(tmp_path / "run", train_num=1),
        HOME=str(locked / "me"),
        PLSC_CACHE_DIR=str(locked / "plsc"),
    )
    assert done.returncode == 0 and "set PLSC_CACHE_DIR" in done.stderr, done.stderr
    assert list((tmp_path / "run/visualdl").iterdir())


@pytest.mark.system
def test_a_truncated_library_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PLSC_CACHE_DIR", str(tmp_path))
    toolchain = Cpu().toolchain().extended(compile=["-O0"])  # It only has to build, and quickly.
    library = build.library("attention", toolchain)
    content = library.read_bytes()
    library.write_bytes(content[:1000])
    assert build.library("attention", toolchain).read_bytes() == content


def test_a_compiler_that_fails_on_one_family_alone(tmp_path, monkeypatch, capsys):
    settings = {"backbone": "SmallNet", "image_size": 16, "train_num": 2, "lr": 0.01}
    native = train(tmp_path / "native", **settings)
    plain = Cpu.load_kernels

    def load(here, family):
        if family == "convolution":
            raise build.KernelsUnavailable("the compiler failed")
        return plain(here, family)

    monkeypatch.setattr(Cpu, "load_kernels", load)
    np.testing.assert_allclose(history(train(tmp_path / "auto", **settings)), history(native), rtol=1e-3)
    assert "backbone: native kernels (batch_norm)" in capsys.readouterr().out
    train(tmp_path / "insisting", 2, kernels="native", **settings)


@pytest.mark.parametrize(
    ("flag", "hint"),
    [
        ("--margin=0.4", "did you mean margin2"),
        ("--epochs=1", "--train_num '20 epochs'"),
        ("--sample_rate=1", "did you mean sample_ratio?"),
        ("--gpus=0", "paddle.distributed.launch"),
        ("--quux=1", "--help lists them"),
        ("--backbone=ir_101", "did you mean FresResNet100?"),
        ("--backbone=r50", "did you mean FresResNet50?"),
    ],
)
def test_hints(flag, hint, capsys):
    assert run("train", ["--config_file=quickstart", flag]) == 2
    assert hint in capsys.readouterr().err


def test_outputs_that_cannot_be_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_tree(tmp_path))
    assert run("dataset", ["inspect", ".", "--contact_sheet=a.psd"]) == 2
    assert ".psd files cannot be written" in capsys.readouterr().err
    assert run("dataset", ["pack", ".", "--output_dir=~nobody-here/x"]) == 0


def test_a_far_that_the_pairs_cannot_measure(caplog):
    roc._warn_once.cache_clear()  # An earlier test may have drawn the same warning.
    roc.Roc(np.arange(146.0), np.arange(146) % 2 == 0).figures((0.1, 0.01), ())
    assert "73 pairs of different identities are too few to measure a FAR of 0.01" in caplog.text
