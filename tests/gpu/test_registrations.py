"""Every op of the programs that a GPU would get has a GPU kernel for its dtype."""

from pathlib import Path

import paddle
import pytest

from plsc.backbones import Architecture
from plsc.check.cases import low_precision_scenarios, scenarios
from tests.gpu.programs import kernels_of, pretend_gpus, step_with

pytestmark = pytest.mark.usefixtures("fresh_program")

LINES = Path(__file__).with_name("gpu_kernels.txt").read_text().splitlines()
REGISTERED = {name: set(dtypes) for name, *dtypes in (line.split() for line in LINES if line[0] != "#")}
HALVES = {"float16", "bfloat16"}
# Between them they take every route through the head and the update.
CASES = (
    *("sphereface, sampled update", "combined margin, dense", "sparse_momentum", "plain softmax"),
    *("sub-centres and filtering", "replicated", "positives above the quota, on one rank", "dynamic batch"),
    *("accumulation", "decoupled decay", "sgd", "adamw, sampled", "adamw, dense", "bfloat16 centres"),
)


def unregistered(used):
    return {(name, dtype) for name, dtype in used if dtype not in REGISTERED.get(name, ())}


@pytest.mark.parametrize(
    ("kernels", "name"), [*(("graph", name) for name in CASES), ("native", "arcface"), ("native", "clipping")]
)
def test_the_head(kernels, name, monkeypatch):
    pretend_gpus(monkeypatch, 2)
    scenario = {**scenarios(kernels), **low_precision_scenarios(kernels)}[name].build()
    assert not unregistered(kernels_of(scenario.main) | kernels_of(scenario.startup))


@pytest.mark.parametrize("backbone", ["SmallResNet", "FresResNet18", "MobileFaceNet", "ViT_tiny"])
def test_a_backbone_in_any_precision(backbone, monkeypatch):
    """Autocast cannot build these here, so each op of the float32 network must have both half types."""
    pretend_gpus(monkeypatch, 2)
    forward = set()

    def features():
        layer = Architecture(backbone, 16, 32).build(0.1, "NHWC")
        embedded = layer(paddle.static.data("x", [2, 3, 32, 32]))
        forward.update(name for name, _ in kernels_of(paddle.static.default_main_program()))
        return embedded.astype("bfloat16")

    main, startup, _ = step_with(features)
    used = kernels_of(main) | kernels_of(startup)
    halved = {name for name, dtype in used if name.removesuffix("_grad") in forward or dtype in HALVES}
    assert not unregistered(used | {(name, dtype) for name in halved for dtype in HALVES})
