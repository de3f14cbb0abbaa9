"""A transformer's fused layers against Paddle's built-in ops, in float32 and in float64."""

import numpy as np
import paddle
import pytest
from paddle import nn

import plsc
from plsc.backbones.general_vit import ViT
from plsc.backbones.vit import Attention, Block, VisionTransformer, linear
from tests.fusion.programs import chain, check, cut, images, kinds, model, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKEN_OPS = {"layer_norm", "gelu", "relu6", "softmax"}
SHAPE = (5, 12)


@pytest.fixture(autouse=True)
def static_mode():
    plsc.init("cpu")


def left(built):
    return [kind for kind in kinds(built.main) if kind in TOKEN_OPS]


def test_the_face_vit_keeps_only_its_products():
    shape = (3, 18, 27)
    built = check(
        lambda: VisionTransformer(16, 2, 8, (18, 27), 0.0), shape, images(shape, [6]), input_grad=False
    )
    assert not left(built)
    # The one sum adds the positions. The patches' bias is part of their convolution.
    assert kinds(built.main).count("add_grad") == 1
    assert "add_n" not in kinds(built.main)


@pytest.mark.parametrize("options", [{"layer_scale": True}, {"first_norm": True, "qkv_bias": False}])
def test_a_published_vit(options):
    sizes = {"width": 12, "depth": 2, "heads": 3, "hidden": 20, "patch": 4, "grid": (2, 2)}
    built = check(lambda: ViT(12, 8, 0.0, **sizes, **options), (3, 8, 8), input_grad=False)
    assert left(built) == ["layer_norm"], "that of the class token alone"
    assert "left 1 residual sum(s) in built-in ops, as no layer norm of all its tokens follows" in built.notes


def test_stochastic_depth_drops_the_same_images():
    def make():
        block = Block([nn.LayerNorm(12), Attention(12, 3)], [nn.LayerNorm(12), linear(12, 12)], 0.5)
        return nn.Sequential(block, nn.LayerNorm(12))

    results = []
    for native in (False, True):
        built = model(make, SHAPE, native=native)
        paddle.seed(1)
        results.append(train(built, images(SHAPE, [9])))
    assert "multiply_grad" not in kinds(built.main)[kinds(built.main).index("residual_norm_backward") :]
    for theirs, ours in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * abs(theirs).max())


class Wired(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.norm = nn.LayerNorm(12)
        self.other_norm = nn.LayerNorm(12)
        self.linear = nn.Linear(12, 12)
        self.row = self.create_parameter([12])
        self.function = function

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.other_norm((y := net.norm(x + net.linear(x))) + net.linear(y)),
        lambda net, x: net.norm(net.row * net.linear(x) + x),
        lambda net, x: net.norm((y := net.linear(x)) + x) + y,
        lambda net, x: net.norm(y := net.linear(x) + x) * net.other_norm(y) + y,
        lambda net, x: net.norm(x + x),
        lambda net, x: net.norm(net.linear(x) + net.linear(x * x)),
        lambda net, x: net.norm(x + net.linear(x) * x[:, :1, :1]),
        lambda net, x: net.norm(x + net.linear(x) * x[:, :1, :1].detach()),
        lambda net, x: net.norm(x + net.linear(x).mean(1, keepdim=True)),
        lambda net, x: net.norm(x + cut(net.linear(x))),
        lambda net, x: net.norm(cut(x + net.linear(x))) + x,
        lambda net, x: (y := x + net.linear(x)) + net.norm(y).detach(),
        lambda net, x: nn.functional.gelu(net.linear(x)) + nn.functional.relu6(net.linear(5 * x)),
        lambda net, x: nn.functional.gelu(y := net.linear(x)) * y,
    ],
)
def test_layers_that_are_wired_otherwise(function):
    assert "layer_norm" not in left(check(lambda: Wired(function), SHAPE))


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (chain(lambda: nn.Linear(12, 12), lambda: nn.GELU(approximate=True)), "only the exact GELU"),
        (lambda: nn.LayerNorm([5, 12]), "more than the last axis"),
        (lambda: nn.LayerNorm(12, bias_attr=False), "lacks an input, a scale or a bias"),
    ],
)
def test_the_report_says_why_a_layer_stays(make, why):
    built = model(make, SHAPE, native=True)
    assert why in built.notes and kinds(built.main) == kinds(model(make, SHAPE).main)
