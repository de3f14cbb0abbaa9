"""What a model from elsewhere is fed follows from its ops, and never from their names."""

import cv2
import numpy as np
import onnx.parser
import pytest
from PIL import Image

from plsc.commands import run
from plsc.models.loading import load
from tests.data.samples import noise
from tests.evaluation import direct
from tests.people import pixel_model


def embedded(folder, flags=(), batch="N", kind="float", start="x = Cast<to = 1>(data)", names=(), status=0):
    """By a model whose embedding is its own input. Also returns the pixels, channels first."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        same ({kind}[{batch}, 3, 4, 4] data) => (float[{batch}, 48] embedding)
        <float[1] mean = {{100}}, float[1] scale = {{0.01}}, float[1] top = {{255}}, float[1] half = {{0.5}},
         float[3] ones = {{1, 1, 1}}, float[3] zeros = {{0, 0, 0}}, float[3] means = {{100, 100, 100}},
         float[3] variances = {{3600, 3600, 3600}}, int64[3] backwards = {{2, 1, 0}},
         float[3,3,1,1] faint = {{0.008, 0, 0, 0, 0.008, 0, 0, 0, 0.008}}>
        {{ {start} embedding = Flatten(x) }}""")
    for node, name in zip(model.graph.node, names, strict=False):
        node.name = name
    onnx.save(model, folder / "model.onnx")
    (folder / "images").mkdir()
    views = direct.noisy_views(5, 1, 4)[:, 0]
    pixels = np.stack([direct.save_image(folder / f"images/{n}.png", view) for n, view in enumerate(views)])
    files = [
        f"--onnx_file={folder}/model.onnx",
        f"--image_path={folder}/images",
        f"--output={folder}/out.npz",
    ]
    assert run("inference", [*files, "--mirror=False", *flags]) == status
    if status:
        return None
    return np.load(folder / "out.npz")["embeddings"], pixels.transpose(0, 3, 1, 2).astype("float64")


OWN = {"start": "c = Sub(data, mean) x = Mul(c, scale)", "names": ("_minusscalar0", "Mul_1")}
IMAGENET = np.array([123.7, 116.3, 103.5])[:, None, None], np.array([58.4, 57.1, 57.4])[:, None, None]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"batch": 1}, lambda x: x - 127.5),
        ({"batch": 2}, lambda x: x - 127.5),
        ({"kind": "uint8"}, lambda x: x),
        (OWN, lambda x: x - 100),
        ({"start": "c = Sub(data, mean) x = Div(c, top)", "names": ("/Sub", "/Div")}, lambda x: x - 100),
        ({"start": "c = Div(data, top) x = Sub(c, half)"}, lambda x: x - 127.5),
        ({"start": "x = Div(data, top)"}, lambda x: x),
        ({"start": "x = Sub(data, mean)"}, lambda x: x - 100),
        ({"start": "c = Sub(data, half) x = Div(c, half)"}, lambda x: x - 127.5),
        ({"start": "m = Mul(half, top) c = Sub(data, m) x = Div(c, m)"}, lambda x: x - 127.5),
        ({"start": "x = BatchNormalization(data, ones, zeros, means, variances)"}, lambda x: x - 100),
        ({"start": "c = Gather<axis = 1>(data, backwards) x = Sub(c, mean)"}, lambda x: x[:, ::-1] - 100),
        ({"start": "c = Identity(data) x = Identity(c)", "names": ("Sub_0", "Mul_1")}, lambda x: x - 127.5),
        ({**OWN, "flags": ["--input_mean=-50", "--input_std=1"]}, lambda x: x - 50),
        ({"flags": ["--channel_order=bgr"]}, lambda x: x[:, ::-1] - 127.5),
        (
            {"flags": ["--input_mean=123.7,116.3,103.5", "--input_std=58.4,57.1,57.4"]},
            lambda x: (x - IMAGENET[0]) / IMAGENET[1],
        ),
    ],
)
def test_feeding(tmp_path, model, expected):
    found, pixels = embedded(tmp_path, **model)
    rows = expected(pixels).reshape(5, -1)
    np.testing.assert_allclose(found, rows / np.linalg.norm(rows, axis=1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("start", ["x = Add(data, top)", "x = Conv(data, faint)"])
def test_an_input_that_the_ops_do_not_settle_is_asked_for(tmp_path, start, capsys):
    embedded(tmp_path, start=start, status=2)
    assert "--input_mean and --input_std" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["model.yaml", "config.json"])
def test_a_config_beside_the_model_gives_the_colour_order(tmp_path, file):
    (tmp_path / file).write_text('{"conf": {"color_space": "BGR"}}')
    found, pixels = embedded(tmp_path)
    np.testing.assert_allclose(found[0], direct.unit((pixels[0, ::-1] - 127.5).ravel()), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "resize"),
    [
        ("area", lambda x: cv2.resize(x, (4, 4), interpolation=cv2.INTER_AREA)),
        ("bilinear", lambda x: cv2.resize(x, (4, 4))),
        ("bicubic", lambda x: np.asarray(Image.fromarray(x).resize((4, 4), Image.Resampling.BICUBIC))),
    ],
)
def test_each_resize_filter_is_the_call_that_the_docs_name(tmp_path, name, resize):
    image = noise(0, 19)
    found = load(pixel_model(tmp_path), resize_filter=name, mirror=False).embed([image])[0]
    np.testing.assert_allclose(
        found, direct.unit((resize(image) - 127.5).transpose(2, 0, 1).ravel()), atol=1e-6
    )
