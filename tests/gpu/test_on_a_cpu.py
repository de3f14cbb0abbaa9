"""What a machine without a GPU says and does about GPU settings, and about a CUDA build of Paddle."""

import re
import sys
from pathlib import Path

import paddle
import pytest

import plsc
from plsc import device, precision
from plsc.commands import run
from plsc.device import cuda_versions
from plsc.device.cuda import Cuda
from plsc.distributed import joining
from plsc.errors import UserError
from plsc.kernels.build import KernelsUnavailable
from plsc.trials.record import Trial
from tests.launching import ROOT

pytestmark = pytest.mark.usefixtures("fresh_program")
INSTALL = cuda_versions.NEEDS[0].install


@pytest.mark.skipif(paddle.device.is_compiled_with_cuda(), reason="about the CPU wheel")
def test_what_a_cpu_says_of_gpu_settings(capsys, caplog):
    assert run("check", ["--device", "gpu"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert INSTALL in line
    features = precision.embed(paddle.nn.Linear(2, 2), paddle.static.data("x", [1, 2]), enabled=True)
    assert features.dtype == paddle.float32 and "computes in float32" in caplog.text


def test_the_readme_gives_the_same_install_command():
    assert INSTALL in (ROOT / "README.md").read_text()


def test_a_cuda_build_writes_a_linear_layer_as_the_cpu_build_does(monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    paddle.nn.Linear(2, 2)(paddle.static.data("x", [1, 2]))
    assert re.findall(r"pd_op\.(\w+)", str(paddle.static.default_main_program())) == ["data", "matmul", "add"]


def test_the_docs_have_the_table_of_cards():
    page = (ROOT / "docs/guides/gpu.md").read_text()
    for needs in cuda_versions.NEEDS:
        assert "| {} | `{}` | {}.{} |".format(needs.cards, needs.wheels, *needs.least_nvcc) in page


def test_the_extras_and_init_ask_for_the_same_paddle(monkeypatch):
    pinned = re.findall(r'"paddlepaddle(?:-gpu)?==([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    assert set(pinned) == {joining._LEAST_PADDLE}
    monkeypatch.setattr(joining, "_joined", False)
    monkeypatch.setattr(joining, "_LEAST_PADDLE", "3.3.2")
    with pytest.raises(UserError, match=r"needs Paddle 3\.3\.2, and this is 3\.3\.1"):
        plsc.init()


def test_a_gpu_build_says_why_it_takes_the_cpu(monkeypatch, caplog):
    assert device.find("auto").kind == "CPU" and not caplog.text
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    assert device.find("cpu").kind == "CPU" and not caplog.text
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 0)
    assert device.find("auto").kind == "CPU" and "runs on the CPU, because no GPU is visible" in caplog.text


def test_blackwell_is_sent_to_its_own_index(monkeypatch):
    built_for = [70, 75, 80, 86, 90]
    assert not any(cuda_versions.why_wrong_build(card, built_for) for card in [(7, 0), (8, 9), (9, 0)])
    monkeypatch.setattr(paddle.version, "cuda_archs", lambda: built_for)
    monkeypatch.setattr(Cuda, "capability", lambda _: (12, 0))
    with pytest.raises(UserError, match=r"compute capability 12\.0: pip uninstall .*/cu129/"):
        Cuda().set_up(None, True)


@pytest.mark.parametrize(
    ("card", "nvcc", "driver", "remedy"),
    [
        ((9, 0), (13, 0), (12, 6), "update the driver, or point CUDA_HOME at CUDA 12"),
        ((10, 0), (12, 6), (13, 0), "point CUDA_HOME at CUDA 12.8 or later"),
        ((7, 0), (13, 0), (13, 0), "point CUDA_HOME at CUDA 12"),
    ],
)
def test_an_nvcc_that_does_not_fit_is_named(card, nvcc, driver, remedy):
    cuda_versions.require_fitting_nvcc((9, 0), (12, 9), (12, 2))
    with pytest.raises(KernelsUnavailable, match=rf"nvcc {nvcc[0]}\.{nvcc[1]} is too") as raised:
        cuda_versions.require_fitting_nvcc(card, nvcc, driver)
    assert raised.value.remedy == remedy


def test_a_trial_reports_its_real_error_and_keeps_the_log(tmp_path, monkeypatch):
    cause = "OSError: (External) a CUDA kernel of the head failed: CUDA driver version is insufficient"
    printed = f"Traceback\n    {cause}\n  [operator < custom_kernel > error]"
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho '{printed}'\nexit 1\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(device.current(), "load_kernels", str)
    monkeypatch.setenv("PLSC_CACHE_DIR", str(tmp_path / "cache"))
    reason, log = Trial("head").failure().split("; see ")
    assert reason == cause and printed in Path(log).read_text()
