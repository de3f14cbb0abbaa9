import json
import re
import sys
import textwrap
from unittest.mock import ANY

import numpy as np
import onnx
import onnxruntime
import paddle
import pytest

from plsc.backbones import Architecture
from plsc.commands import run
from plsc.export import exporting
from plsc.models.paddle_runtime import PaddleEmbedder
from tests.backbones import reference
from tests.backbones.weights import random_images
from tests.evaluation.direct import unit
from tests.export.checkpoints import write_checkpoint


def export(folder, kind, *more):
    flags = ["--checkpoint_dir", folder / "run", "--export_type", kind, "--output_dir", folder / "out", *more]
    return run("export", list(map(str, flags)))


def assert_matches(embed, expected, images):
    for batch in (1, 2, 7):
        assert np.abs(unit(embed(images[:batch])) - unit(expected[:batch])).max() < 1e-4


@pytest.mark.parametrize(
    "backbone",
    [
        name if name == "SmallNet" else pytest.param(name, marks=pytest.mark.system)
        for name in reference.FORWARD
    ],
)
def test_both_formats_match_numpy_at_any_batch(tmp_path, capfd, backbone):
    weights = write_checkpoint(tmp_path / "run", Architecture(backbone, 10, 21))
    images = random_images(7, 21, seed=5)
    expected = reference.forward(backbone, weights, images)
    assert export(tmp_path, "onnx") == export(tmp_path, "paddle") == 0
    printed = capfd.readouterr()
    assert len(re.findall(r"\de-\d\d at batch 7; within the tolerance of 1e-04", printed.out)) == 2
    files = sorted(file.name for file in (tmp_path / "out").iterdir())
    assert files == [f"{backbone}.{suffix}" for suffix in ("json", "onnx", "pdiparams")]

    session = onnxruntime.InferenceSession(tmp_path / "out" / f"{backbone}.onnx")
    assert capfd.readouterr().err == ""
    assert_matches(lambda batch: session.run(["embedding"], {"image": batch})[0], expected, images)
    executor = paddle.static.Executor(paddle.CPUPlace())
    with paddle.static.scope_guard(paddle.static.Scope()):
        program, feeds, fetches = paddle.static.load_inference_model(
            str(tmp_path / "out" / backbone), executor
        )
        assert feeds == ["image"]
        assert_matches(lambda batch: executor.run(program, {"image": batch}, fetches)[0], expected, images)


OWN_LAYERS = """
    import paddle

    class Scaled(paddle.nn.Layer):
        def __init__(self, embedding_size):
            super().__init__()
            self.linear = paddle.nn.Linear(3, embedding_size)

        def forward(self, image):
            return self.linear(((image - image.mean([1], keepdim=True)) * image).mean([2, 3]))

    class ChannelsLast(paddle.nn.Layer):
        def __init__(self, embedding_size):
            super().__init__()
            self.conv = paddle.nn.Conv2D(3, embedding_size, 3, data_format="NHWC")

        def forward(self, image):
            return self.conv(image.transpose([0, 2, 3, 1])).mean([1, 2])

    class Exotic(Scaled):
        def forward(self, image):
            return paddle.i0e(super().forward(image))
"""


@pytest.fixture
def own_layers(tmp_path, monkeypatch):
    (tmp_path / "own_layers.py").write_text(textwrap.dedent(OWN_LAYERS))
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_layers", None)


def test_onnx_has_the_shape_that_insightface_expects(tmp_path, own_layers):
    write_checkpoint(tmp_path / "run", Architecture("own_layers:Scaled", 6, 112), mirror=True)
    assert export(tmp_path, "onnx", "--backbone", "own_layers:Scaled") == 0
    model = onnx.load(tmp_path / "out/Scaled.onnx")
    onnx.checker.check_model(model, full_check=True)

    def described(values):
        types = [value.type.tensor_type for value in values]
        return [(t.elem_type, [d.dim_param or d.dim_value for d in t.shape.dim]) for t in types]

    assert described(model.graph.input) == [(onnx.TensorProto.FLOAT, ["batch", 3, 112, 112])]
    assert described(model.graph.output) == [(onnx.TensorProto.FLOAT, ["batch", 6])]
    first = model.graph.node[:8]
    assert {"Sub", "Mul"} <= {node.op_type for node in first}
    assert not any(node.name.startswith(("Sub", "_minus", "Mul", "_mul")) for node in first)
    record, *levels = model.metadata_props
    assert [(each.key, each.value) for each in levels] == [
        ("input_mean", "127.5"),
        ("input_std", "127.5"),
        ("channel_order", "RGB"),
    ]
    assert (record.key, json.loads(record.value)) == (
        "plsc",
        {
            "architecture": {"backbone": "own_layers:Scaled", "embedding_size": 6, "image_size": 112},
            "preprocessing": {
                "color": "RGB",
                "mean": 127.5,
                "std": 127.5,
                "mirror": True,
                "resize_filter": "area",
                "resize_mode": "stretch",
                "crop_share": 1.0,
                "crop_rounding": "down",
            },
            "step": 3,
            "weights": ANY,
        },
    )


def test_an_operator_that_onnx_lacks_is_one_line(tmp_path, own_layers, capfd):
    write_checkpoint(tmp_path / "run", Architecture("own_layers:Exotic", 6, 8))
    assert export(tmp_path, "onnx", "--backbone", "own_layers:Exotic") == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "unsupported operators" in line and not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("error", [1e-3, np.nan])
def test_a_difference_above_the_tolerance_fails_and_keeps_the_old_export(tmp_path, monkeypatch, capfd, error):
    class WrongAtBatchTwo(exporting.PaddleEmbedder):
        def __call__(self, images):
            output = super().__call__(images)
            return unit(output) + error if len(images) == 2 else output

    monkeypatch.setattr(exporting, "PaddleEmbedder", WrongAtBatchTwo)
    write_checkpoint(tmp_path / "run", Architecture("SmallNet", 6, 8))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/SmallNet.json").write_text("old")
    assert export(tmp_path, "paddle") == 1
    assert "above the tolerance of 1e-04" in capfd.readouterr().err
    assert [file.read_text() for file in (tmp_path / "out").iterdir()] == ["old"]


def test_arcface_paddles_flags_are_checked_against_the_checkpoint(tmp_path, capfd):
    write_checkpoint(tmp_path / "run", Architecture("SmallNet", 6, 8))
    assert (
        export(tmp_path, "paddle", "--is_static", "True", "--backbone", "SmallNet", "--embedding_size", 6)
        == 0
    )
    for flag, value, message in [
        ("--is_static", "False", "only the static graph"),
        ("--backbone", "FresResNet50", "has SmallNet"),
        ("--embedding_size", 512, "has 6"),
        ("--output_dir", tmp_path / "out/SmallNet.json", "cannot write to output_dir"),
        ("--export_type", "tflite", "invalid choice"),
    ]:
        capfd.readouterr()
        assert export(tmp_path, "paddle", flag, value) == 2
        (line,) = capfd.readouterr().err.splitlines()
        assert message in line


def test_a_channels_last_program_does_not_disturb_a_paddle_model(tmp_path, fresh_program):
    weights = write_checkpoint(tmp_path / "run", Architecture("ViT_tiny", 10, 21))
    images = random_images(7, 21, seed=5)
    assert export(tmp_path, "paddle") == 0
    embedder = PaddleEmbedder(tmp_path / "out/ViT_tiny.json", tmp_path / "out/ViT_tiny.pdiparams", {})
    pooled = paddle.nn.functional.max_pool2d(paddle.ones([1, 4, 4, 3]), 2, data_format="NHWC")
    executor = paddle.static.Executor()
    executor.run(fetch_list=[pooled])
    assert_matches(embedder, reference.forward("ViT_tiny", weights, images), images)


def test_an_own_backbone_with_channels_last_layers_is_exported(tmp_path, own_layers):
    weights = write_checkpoint(tmp_path / "run", Architecture("own_layers:ChannelsLast", 6, 16))
    assert export(tmp_path, "paddle", "--backbone", "own_layers:ChannelsLast") == 0
    images = random_images(7, 16)
    windows = np.lib.stride_tricks.sliding_window_view(images.astype("float64"), (3, 3), axis=(2, 3))
    expected = np.einsum("ncij,ocij->no", windows.mean((2, 3)), weights["conv.weight"]) + weights["conv.bias"]
    embedder = PaddleEmbedder(tmp_path / "out/ChannelsLast.json", tmp_path / "out/ChannelsLast.pdiparams", {})
    assert_matches(embedder, expected, images)
