"""What a machine without a GPU says and does about GPU settings, and about a CUDA build of Paddle."""

import re

import paddle
import pytest

from plsc import precision
from plsc.commands import run
from plsc.device.cuda import INSTALL
from tests.launching import ROOT

pytestmark = pytest.mark.usefixtures("fresh_program")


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
