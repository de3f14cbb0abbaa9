"""The rewrites that only a GPU gets, judged by the program's structure."""

import numpy as np
import paddle
import pytest

import plsc
from passes import ir
from plsc import precision
from plsc.backbones import Architecture
from plsc.check import running
from plsc.commands import run
from plsc.errors import UserError
from plsc.kernels import choice
from tests.gpu.programs import ops_of, pretend_gpus, step_with

pytestmark = pytest.mark.usefixtures("fresh_program")

# Each of these makes the host wait for the device, to learn a shape or a value.
WAITING = {"assert", "unique", "nonzero", "masked_select", "memcpy_d2h"}
require_agreement = choice._require_agreement


def half_features():
    """In bfloat16, since the CPU wheel will not even build a float16 product."""
    return paddle.nn.Linear(8, 16)(paddle.static.data("x", [32, 8])).astype("bfloat16")


def kinds(program):
    return [ir.kind(op) for op in ops_of(program)]


@pytest.mark.parametrize("kernels", ["graph", "native"])
def test_a_step_on_several_gpus(kernels, monkeypatch):
    pretend_gpus(monkeypatch, 4)
    main, _, step = step_with(half_features, kernels=kernels)
    (scattered,) = ops_of(main, "reduce_scatter")
    assert (scattered.operand_source(0).shape, scattered.result(0).shape) == ([128, 16], [32, 16])
    assert not WAITING & set(kinds(main))
    names = [report.name for report in step.reports]
    assert names[:3] == ["amp_pass", "gather_optimization_pass", "lazy_momentum_pass"]
    assert {parameter.dtype for parameter in main.global_block().all_parameters()} == {paddle.float32}


def test_only_the_products_are_in_half_precision(monkeypatch):
    pretend_gpus(monkeypatch, 2)
    main, *_ = step_with(half_features, kernels="graph")
    halves = (paddle.float16, paddle.bfloat16)
    products = [op for op in ops_of(main, "matmul") if 5000 in op.result(0).shape]
    assert products and all(op.operand_source(0).dtype in halves for op in products)
    for op in ops_of(main):
        if ir.kind(op) in ("exp", "log", "sum", "max", "rsqrt", "sqrt", "acos", "p_norm"):
            assert op.operand_source(0).dtype not in halves, op
        if ir.kind(op) == "cast" and op.operand_source(0).dtype == paddle.int64:
            assert op.result(0).dtype not in halves, op


def test_nhwc_reaches_every_convolution(monkeypatch):
    pretend_gpus(monkeypatch, 1)

    def features():
        backbone = Architecture("FresResNet18", 16, 32).build(0.0, "NHWC")
        return backbone(paddle.static.data("x", [2, 3, 32, 32]))

    main, *_ = step_with(features)
    assert {op.attrs()["data_format"] for op in ops_of(main, "conv2d")} == {"NHWC"}
    assert not [name for name in kinds(main) if "plsc" in name], "auto means stock ops on a GPU"


def test_native_kernels_that_fail_their_check_are_refused(monkeypatch):
    pretend_gpus(monkeypatch, 1)
    monkeypatch.setattr(choice, "_require_agreement", require_agreement.__wrapped__)
    monkeypatch.setattr(running, "_largest_error", lambda scenario: float("nan"))
    with pytest.raises(UserError, match=r"disagree with the reference .* use kernels: graph"):
        step_with(half_features, kernels="native")


@pytest.mark.parametrize("kernels", ["graph", "native"])
def test_a_label_out_of_range_skips_the_step_without_an_assert(kernels, monkeypatch):
    pretend_gpus(monkeypatch, 1)
    head = plsc.LargeScaleClassifier(50, 4, 0.5, kernels=kernels)
    loss = head(paddle.create_parameter([2, 4], "float32"), paddle.static.data("y", [2], "int64"))
    step = plsc.minimize(paddle.optimizer.Momentum(0.1), loss)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    for labels, skipped in (([0, 49], False), ([0, 50], True), ([-1, 3], True)):
        feed = {"y": np.array(labels)}
        assert executor.run(feed=feed, fetch_list=[step.skipped])[0].item() == skipped


@pytest.mark.skipif(paddle.device.is_compiled_with_cuda(), reason="about the CPU wheel")
def test_what_a_cpu_says_of_gpu_settings(capsys, caplog):
    assert run("check", ["--device", "gpu"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "pip install paddlepaddle-gpu" in line
    features = precision.embed(paddle.nn.Linear(2, 2), paddle.static.data("x", [1, 2]), enabled=True)
    assert features.dtype == paddle.float32 and "computes in float32" in caplog.text
