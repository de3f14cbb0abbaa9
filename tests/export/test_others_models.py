"""Models from elsewhere are fed as the `insightface` package would, unless a flag says otherwise."""

import numpy as np
import onnx.parser
import pytest

from plsc.commands import run
from tests.evaluation import direct


def embedded(folder, flags=(), batch="N", kind="float", start="x = Cast<to = 1>(data)", names=()):
    """By a model whose embedding is its own input. Also returns the pixels, channels first."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        same ({kind}[{batch}, 3, 4, 4] data) => (float[{batch}, 48] embedding)
        <float[1] mean = {{100}}, float[1] scale = {{0.01}}>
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
    assert run("inference", [*files, "--mirror=False", *flags]) == 0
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
