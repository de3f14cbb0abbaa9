"""Whole networks on the native layers, beside the built-in ops."""

import numpy as np
import paddle
import pytest
from paddle import nn

from passes import ir
from plsc import scope
from plsc.backbones import general_vit, mobilefacenet, resnet
from plsc.backbones.blocks import ConvBackbone, ConvNorm
from plsc.kernels import operators
from tests.gpu.on_stand_in.steps import batch, model_of

NETS = "tests.training.tiny_nets"


class Inverted(ConvBackbone):
    def __init__(self, embedding_size, data_format):
        body = [ConvNorm(3, 8, 3, data_format, stride=6), mobilefacenet.Bottleneck(8, 8, 16, 1, data_format)]
        super().__init__(body, 8 * 9, embedding_size, 0.0, data_format)


def residual(embedding_size, data_format):
    return resnet.ResNet(embedding_size, 0.0, data_format, (2, 1), (8, 16), (), (1, 2), (8,))


def scaled_vit(embedding_size, image_size):
    sizes = {"width": 16, "depth": 2, "heads": 2, "hidden": 24, "patch": 6, "grid": (3, 3)}
    return general_vit.ViT(embedding_size, image_size, 0.3, **sizes, layer_scale=True)


class Own(nn.Layer):
    """As a user writes one: a single slope, a norm that is used twice, and 12 channels in its last norm."""

    def __init__(self, embedding_size):
        super().__init__()
        self.conv, self.narrow = (nn.Conv2D(*each, 3, 2, data_format="NHWC") for each in ((3, 8), (8, 12)))
        self.norm, self.last = (nn.BatchNorm2D(channels, data_format="NHWC") for channels in (8, 12))
        self.prelu = nn.PReLU(data_format="NHWC")
        self.linear = nn.Linear(12 * 9, embedding_size)

    def forward(self, image):
        x = self.conv(image.transpose([0, 2, 3, 1]))
        x = self.prelu(x + self.norm(x))
        return self.linear(self.last(self.narrow(nn.functional.relu(self.norm(x)))).flatten(1))


def trained(backbone, steps=2, **choices):
    """The model, and the movement of each of its tensors."""
    with paddle.static.scope_guard(paddle.static.Scope()):
        model = model_of(backbone, lr=0.5, **choices)
        start = model.saved_tensors()[0]
        model.batch.put(batch())
        for step in range(steps):
            for part in range(choices.get("accumulate_steps", 1)):
                assert not model.run(step, part, batch()).skipped
        return model, {key: values - start[key] for key, values in model.saved_tensors()[0].items()}


def distance(found, expected, statistics):
    keys = [key for key in expected if key.endswith(("_mean", "_variance")) == statistics]
    found, expected = (
        np.concatenate([[0], *(each[key].ravel() for key in keys)]) for each in (found, expected)
    )
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-30)


def kinds(model):
    return [operators.name_of(op) or ir.kind(op) for op in ir.walk(model._program.global_block())]


@pytest.mark.parametrize(
    ("backbone", "choices", "operator", "count"),
    [
        (f"{NETS}:TinyIResNet", {}, "batch_norm", 11),
        (f"{NETS}:TinyIResNet", {"amp_dtype": "bfloat16"}, "batch_norm", 11),
        (f"{NETS}:TinyIResNet", {"accumulate_steps": 2}, "batch_norm", 11),
        (f"{NETS}:TinyIResNet", {"freeze_layers": ["body.0", "body.1", "body.2.branch.0"]}, "batch_norm", 9),
        (f"{NETS}:TinyIResNet", {"freeze_batch_norm": True}, "batch_norm", 0),
        (f"{__name__}:Inverted", {}, "batch_norm", 4),
        (f"{__name__}:residual", {}, "batch_norm", 8),
        (f"{__name__}:Own", {}, "batch_norm", 2),
        (f"{NETS}:TinyViT", {"dropout": 0.3}, "residual_norm", 5),
        (f"{NETS}:TinyViT", {"amp_dtype": "bfloat16"}, "residual_norm", 5),
        (f"{NETS}:TinyViT", {"freeze_layers": ["50%"]}, "residual_norm", 5),
        (f"{__name__}:scaled_vit", {}, "residual_norm", 4),
        (f"{__name__}:scaled_vit", {"fp16": False}, "activation", 2),
    ],
)
def test_a_step_is_as_near_to_float32_as_one_in_built_in_ops(backbone, choices, operator, count):
    _, exact = trained(backbone, 1, **{**choices, "fp16": False}, kernels="graph")
    _, theirs = trained(backbone, 1, **choices, kernels="graph")
    model, ours = trained(backbone, 1, **choices)
    assert kinds(model).count(operator) == count
    for statistics in (False, True):
        assert distance(ours, exact, statistics) <= 1.5 * distance(theirs, exact, statistics) + 1e-4
    assert [key for key in ours if not ours[key].any()] == [key for key in theirs if not theirs[key].any()]


@pytest.mark.parametrize(
    ("backbone", "choices", "why"),
    [
        (
            f"{NETS}:TinyIResNet",
            {"freeze_batch_norm": True},
            "left 11 batch norm(s) in built-in ops, as it is frozen",
        ),
        (f"{NETS}:TinyIResNet", {"fp16": False}, "as the kernels take float16 or bfloat16 images in NHWC"),
        (
            f"{__name__}:Own",
            {},
            "left 1 batch norm(s) in built-in ops, as the channels are not a multiple of 8",
        ),
    ],
)
def test_the_report_says_why_a_layer_stays(backbone, choices, why):
    assert why in " ".join(map(str, model_of(backbone, **choices).reports))


@pytest.mark.parametrize("backbone", ["TinyIResNet", "TinyViT"])
def test_an_overflow_in_the_forward_pass_changes_nothing(backbone):
    model = model_of(f"{NETS}:{backbone}")
    model.batch.put(batch())
    model.run(0, 0, batch())
    name = next(name for name in model.backbone_variables.values() if name.startswith("conv2d"))
    scope.write(name, scope.read(name) * 1e7)
    names = [*model.backbone_variables.values(), *model.head.store.variable_names]
    before = [scope.read(name).copy() for name in names]
    assert model.run(1, 0, batch()).skipped
    for name, values in zip(names, before, strict=True):
        np.testing.assert_array_equal(scope.read(name), values, name)
