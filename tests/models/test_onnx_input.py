"""What a model from elsewhere is fed is declared or follows from its ops. It is never guessed."""

import json

import cv2
import numpy as np
import onnx.parser
import pytest
from PIL import Image

from plsc.commands import run
from plsc.convert import open_foreign
from plsc.errors import UserError
from plsc.models.loading import load
from tests.data.samples import noise
from tests.evaluation import direct
from tests.people import pixel_model


def embedded(
    folder, flags=(), batch="N", kind="float", start="x = Cast<to = 1>(data)", names=(), status=0, says=None
):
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
    onnx.helper.set_model_props(model, says or {})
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


USUAL = ["--preprocessing=insightface"]
OWN = {"start": "c = Sub(data, mean) x = Mul(c, scale)", "names": ("_minusscalar0", "Mul_1")}
IMAGENET = np.array([123.7, 116.3, 103.5])[:, None, None], np.array([58.4, 57.1, 57.4])[:, None, None]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"batch": 1, "flags": USUAL}, lambda x: x - 127.5),
        ({"batch": 2, "flags": USUAL}, lambda x: x - 127.5),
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
        ({"flags": ["--preprocessing=adaface"]}, lambda x: x[:, ::-1] - 127.5),
        ({"flags": ["--preprocessing=raw", "--input_mean=9"]}, lambda x: x - 9),
        (
            {"says": {"input_mean": "100", "input_std": "2", "channel_order": "BGR"}},
            lambda x: x[:, ::-1] - 100,
        ),
        ({"says": {"input_mean": "100", "input_std": "2"}, "flags": USUAL}, lambda x: x - 127.5),
        ({**OWN, "flags": ["--input_mean=-50", "--input_std=1"]}, lambda x: x - 50),
        ({"flags": [*USUAL, "--channel_order=bgr"]}, lambda x: x[:, ::-1] - 127.5),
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


@pytest.mark.parametrize("start", ["x = Add(data, top)", "x = Conv(data, faint)", "x = Identity(data)"])
def test_an_input_that_the_ops_do_not_settle_is_asked_for(tmp_path, start, capsys):
    embedded(tmp_path, start=start, names=("Sub_0",), status=2)
    assert "--input_mean and --input_std" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["model.yaml", "config.json"])
def test_a_config_beside_the_model_gives_the_colour_order(tmp_path, file):
    (tmp_path / file).write_text('{"conf": {"color_space": "BGR"}}')
    found, pixels = embedded(tmp_path, ["--input_mean=127.5", "--input_std=127.5"])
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


def pillow(image, size, box=None):
    resized = Image.fromarray(image).resize(size, Image.Resampling.BILINEAR)
    return np.asarray(resized.crop(box) if box else resized) / 255


WIDE = noise(0, 40)[:18]
LEVELS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.6, 0.7], "resample": 2}
MEAN = np.array(LEVELS["image_mean"])
STD = np.array(LEVELS["image_std"])
SQUARE = {"height": 4, "width": 4}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"size": SQUARE}, (pillow(WIDE, (4, 4)) - MEAN) / STD),
        ({"size": SQUARE, "include_top": True}, (pillow(WIDE, (4, 4)) - MEAN) / STD**2),
        (
            {"size": 4, "rescale_offset": True, "rescale_factor": 1 / 127.5},
            (2 * pillow(WIDE, (4, 4)) - 1 - MEAN) / STD,
        ),
        (
            {"size": 4, "image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True},
            pillow(WIDE, (4, 4))[..., ::-1],
        ),
        (
            {"size": {"shortest_edge": 7}, "crop_size": SQUARE},
            (pillow(WIDE, (15, 7), (5, 1, 9, 5)) - MEAN) / STD,
        ),
        (
            {"size": {"height": 6, "width": 6}, "crop_size": 4},
            (pillow(WIDE, (6, 6), (1, 1, 5, 5)) - MEAN) / STD,
        ),
        ({"size": 4, "crop_pct": 0.6}, (pillow(WIDE, (13, 6), (4, 1, 8, 5)) - MEAN) / STD),
    ],
)
def test_a_processors_keys_are_followed_also_above_the_onnx_folder(config, expected, tmp_path):
    (tmp_path / "onnx").mkdir()
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(LEVELS | config))
    (found,) = load(pixel_model(tmp_path / "onnx"), mirror=False).embed([WIDE])
    np.testing.assert_allclose(found, direct.unit(expected.transpose(2, 0, 1).ravel()), atol=1e-5)


def test_timm_rounds_a_crops_offset_to_even(tmp_path):
    own = {"mean": [0] * 3, "std": [1] * 3, "interpolation": "bilinear", "crop_pct": 0.57}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": own}))
    (found,) = load(pixel_model(tmp_path), mirror=False).embed([WIDE])
    expected = pillow(WIDE, (15, 7), (6, 2, 10, 6))
    np.testing.assert_allclose(found, direct.unit(expected.transpose(2, 0, 1).ravel()), atol=1e-5)


@pytest.mark.parametrize(
    ("config", "answer"),
    [
        ({"resample": 0}, {"resize_filter": "area"}),
        ({"do_pad": True}, {"resize_mode": "stretch"}),
        ({"size": {"longest_edge": 4}}, {"resize_mode": "crop"}),
        ({"image_mean": None}, {"preprocessing": "imagenet"}),
    ],
)
def test_a_key_that_is_not_followed_is_refused_until_its_flag_is_given(config, answer, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(LEVELS | {"size": 4} | config))
    with pytest.raises(UserError, match=f"cannot follow; give --{next(iter(answer))}"):
        load(pixel_model(tmp_path))
    assert load(pixel_model(tmp_path), **answer).embed([WIDE]).shape == (1, 48)


def written(folder, body, outputs="float[N, 48] y"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 14]>
        net (float[N, 3, 4, 4] x) => ({outputs})
        <float[3] ones = {{1, 1, 1}}, float share = {{0.5}}, bool yes = {{1}}>
        {{ {body} }}""")
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("names", "asked", "size"),
    [
        (("logits", "out"), None, 48),
        (("features", "out"), None, 3),
        (("a", "b"), "b", 48),
        (("a", "b"), None, 0),
    ],
)
def test_the_embedding_is_the_one_possible_output_or_is_asked_for(names, asked, size, tmp_path):
    body = "t = Tanh(x) p = GlobalMaxPool(t) {} = Flatten(p) {} = Flatten(t)".format(*names)
    file = written(tmp_path, body, "float[N, 3, 4, 4] t, float[N, 3] {}, float[N, 48] {}".format(*names))
    given = {"preprocessing": "insightface"}
    if asked:
        given["output_name"] = asked
    if size:
        assert load(file, **given).embedding_size == size
        assert open_foreign(file, **given).architecture.embedding_size == size
    else:
        with pytest.raises(UserError, match=r"--output_name a \(3 numbers\) or b"):
            load(file, **given)


NORMS_ITS_BATCH = "n, m, v = BatchNormalization<training_mode=1>(t, ones, ones, ones, ones)"
DROPS = "d, kept = Dropout(t, share, yes) n = Where(kept, d, t)"


@pytest.mark.parametrize(
    ("body", "opening"), [(NORMS_ITS_BATCH, load), (NORMS_ITS_BATCH, open_foreign), (DROPS, load)]
)
def test_a_model_in_training_mode_is_refused(body, opening, tmp_path):
    with pytest.raises(UserError, match="training mode"):
        opening(written(tmp_path, f"t = Tanh(x) {body} y = Flatten(n)"), preprocessing="insightface")


def test_a_squeeze_without_axes_keeps_one_image_apart(tmp_path):
    file = written(tmp_path, "t = Tanh(x) p = GlobalMaxPool(t) y = Squeeze(p)", "float[N, 3] y")
    assert load(file, preprocessing="raw").embed([WIDE]).shape == (1, 3)
    assert open_foreign(file, preprocessing="raw").backbone_weights() == {}


def test_a_config_of_another_size_is_a_question(tmp_path):
    file = written(tmp_path, "y = Flatten(x)")
    config = '{"pretrained_cfg": {"input_size": [3, 64, 64], "mean": [0.4], "std": [0.2], "crop_pct": 0.8}}'
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(UserError, match="may be another model's"):
        load(file)
    assert load(file, preprocessing="raw").preprocessing.crop_share == 1


def test_a_config_is_not_mixed_with_metadata(tmp_path):
    file = written(tmp_path, "y = Flatten(x)")
    model = onnx.load(file)
    onnx.helper.set_model_props(model, {"channel_order": "BGR"})
    onnx.save(model, file)
    (tmp_path / "config.json").write_text('{"pretrained_cfg": {"mean": [0.4], "std": [0.2]}}')
    found = load(file).preprocessing
    assert (found.channel_order, found.input_mean) == ("RGB", (102,))
