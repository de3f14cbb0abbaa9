"""ONNX graphs as backbones, against onnxruntime."""

import re

import numpy as np
import onnxruntime
import pytest

import plsc
from plsc.backbones.embedder import WeightsEmbedder
from plsc.checkpoint import open_checkpoint
from plsc.commands import run
from plsc.convert import open_foreign
from plsc.convert.translation.ops import OPS
from plsc.data import preprocess
from plsc.errors import UserError
from plsc.evaluation.embedding import unit_rows
from tests.convert.onnx_cases import CLASS_TOKEN, SIDE, attention_weights, write
from tests.launching import ROOT
from tests.training.runs import assert_same_weights, train


def assert_translates(file, batch=1):
    """On five images, a number that no fixed batch here divides."""
    foreign = open_foreign(file, input_mean=[127.5], input_std=[127.5])
    images = foreign.preprocessing.examples(5 * batch)
    session = onnxruntime.InferenceSession(file)
    fed = images if session.get_inputs()[0].shape[1] == 3 else images.transpose(0, 2, 3, 1).copy()
    expected = np.concatenate([session.run(None, {"x": part})[0] for part in np.split(fed, 5)])[:5]
    found = WeightsEmbedder(foreign.architecture, foreign.backbone_weights())(images[:5])
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def joined(*nodes):
    """Each node's result, side by side."""
    lines = [f"r{at} = {node} f{at} = Flatten(r{at})" for at, node in enumerate(nodes)]
    return f"{' '.join(lines)} y = Concat<axis=1>({', '.join(f'f{at}' for at in range(len(nodes)))})"


NORM = {"s": (3,), "b": (3,), "m": (3,), "v": [0.5, 1.0, 2.0]}
GRAPHS = {
    "functions": (
        "a = Abs(x) p = Add(a, one) "
        + joined(
            *(f"{op}(x)" for op in ("Cos", "Sin", "Erf", "Exp", "Neg", "HardSwish", "Relu", "Selu")),
            *(f"{op}(x)" for op in ("Sigmoid", "Softplus", "Tanh", "Mish")),
            *("Log(p)", "Sqrt(p)", "Reciprocal(p)", "Elu<alpha=0.3>(x)", "LeakyRelu(x)", "HardSigmoid(x)"),
            *(
                "Gelu(x)",
                'Gelu<approximate="tanh">(x)',
                "Clip(x, low)",
                "Clip(p, , six)",
                "Clip(x, zero, six)",
            ),
            *("PRelu(x, slopes)", "PRelu(x, row)", "Dropout(x)", "Identity(x)", "CastLike(x, one)"),
        ),
        {"one": 1.0, "low": -0.2, "zero": 0.0, "six": 6.0, "slopes": (3, 1, 1), "row": (SIDE,)},
        20,
    ),
    "arithmetic": (
        "r = Relu(x) p = Exp(x) g = Greater(x, c) n = IsNaN(x) l = LessOrEqual(x, half) e = Equal(r, x) "
        "m = Less(x, c) k = GreaterOrEqual(x, half) o = Not(m) "
        + joined(
            *("Sub(half, r)", "Div(c, p)", "Pow(p, c)", "Pow(half, r)", "Sum(c, r, p)", "Mul(p, c)"),
            *("Max(r, c, half)", "Min(half, r)", "Where(g, x, c)", "Where(n, half, x)", "Where(mask, r, p)"),
            *(f"Cast<to=1>({name})" for name in "leko"),
        ),
        {"c": (3, 1, SIDE), "half": 0.5, "mask": [True, False] * 3 + [True]},
        17,
    ),
    "windows": (
        "s = Reshape(x, line) "
        + joined(
            "Conv<group=3, strides=[2,1], pads=[0,1,2,1], dilations=[1,2]>(x, depth, b)",
            *(
                f'Conv<auto_pad="{mode}", strides=[2,2]>(x, w)'
                for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
            ),
            *("Conv<pads=[1,1]>(s, w1)", "MaxPool<kernel_shape=[4], strides=[3]>(s)"),
            *(
                f"{op}kernel_shape=[{size},{size}], strides=[2,2], {more}>(x)"
                for op in ("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ")
                for size, more in ((3, "pads=[1,1,1,1]"), (2, "ceil_mode=1"), (2, 'auto_pad="SAME_UPPER"'))
            ),
            *("GlobalAveragePool(x)", "GlobalMaxPool(x)"),
        ),
        {"depth": (6, 1, 3, 3), "b": (6,), "w": (2, 3, 2, 4), "w1": (2, 3, 3), "line": [0, 3, -1]},
        19,
    ),
    "norms": (
        "r = Tanh(x) t = Reshape(r, line) g = ReduceMax<axes=[2], keepdims=0>(t) "
        + joined(
            *(f"BatchNormalization<epsilon=0.01>({name}, s, b, m, v)" for name in "rtg"),
            *("InstanceNormalization(r, s, b)", "LayerNormalization<axis=2>(r, area, area)"),
            *("LpNormalization<axis=1>(r)", "LpNormalization<p=1>(r)", "Softmax<axis=1>(r)"),
            *("InstanceNormalization<epsilon=0.1>(r, s, b)", "Selu<alpha=2.0, gamma=0.5>(r)"),
            *(f"Reduce{kind}<axes=[1,-1]>(r)" for kind in ("Mean", "L1", "L2", "SumSquare")),
            "ReduceSum(r, last)",
        ),
        {**NORM, "area": (SIDE, SIDE), "line": [0, 3, -1], "last": [-1]},
        17,
    ),
    "new norms": (
        joined("GroupNormalization<num_groups=1>(x, s, b)", "RMSNormalization(x, row)"),
        {"s": (3,), "b": (3,), "row": (SIDE,)},
        23,
    ),
    "moving": (
        "a, b = Split<axis=1>(x, parts) m = ReduceMean<axes=[2]>(x) u = Unsqueeze(x, first) "
        + joined(
            *("Concat<axis=1>(b, a)", "Slice(x, starts, ends, axes, steps)", "Gather<axis=-1>(x, picks)"),
            *("Expand(m, whole)", "Tile(x, times)", "Squeeze(u, first)", "Pad(x, pads, half)"),
            *(f'Pad<mode="{mode}">(x, pads)' for mode in ("reflect", "edge")),
            *(f'Resize<mode="{mode}">(x, , scales)' for mode in ("nearest", "linear", "cubic")),
        ),
        {
            **{"parts": [1, 2], "starts": [-2, 1], "ends": [-99, 99], "axes": [3, 2], "steps": [-2, 3]},
            **{"picks": [[0, -1], [2, 2]], "whole": [1, 3, 4, SIDE], "times": [1, 2, 1, 2], "first": [0]},
            **{"pads": [0, 0, 2, 0, 0, 0, 1, 3], "half": 0.5, "scales": [1.0, 1.0, 2.0, 0.6]},
        },
        17,
    ),
    "products": (
        "f = Flatten(x) "
        + joined(
            *("Gemm<alpha=0.5, beta=2.0, transB=1>(f, w, b)", "MatMul(square, x)", "MatMul(x, x)"),
            "MatMul(x, row)",
        ),
        {"w": (4, 3 * SIDE**2), "b": (4,), "square": (2, SIDE), "row": (SIDE,)},
        17,
    ),
    "old opsets": (
        joined(
            *(
                "Softmax<axis=2>(x)",
                "Clip<min=-0.5, max=0.2>(x)",
                "Pad<pads=[0,0,1,0,0,0,0,2], value=1.0>(x)",
            ),
            *("Slice<starts=[1], ends=[3], axes=[2]>(x)", 'Upsample<mode="nearest">(x, scales)'),
        ),
        {"scales": [1.0, 1.0, 2.0, 2.0]},
        9,
    ),
    "a branch on a shape": (
        "p = GlobalAveragePool(x) s = Shape<start=3>(p) c = Equal(s, one) y = If(c) <"
        "then_branch = a () => (t) { t = Squeeze(p, last) }, else_branch = b () => (e) { e = Neg(p) }>",
        {"one": [1], "last": [3]},
        17,
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_each_op_gives_onnxruntimes_numbers(name, tmp_path):
    body, weights, opset = GRAPHS[name]
    assert_translates(write(tmp_path / "model.onnx", body, weights, opset=opset))


@pytest.mark.system
@pytest.mark.conformance
@pytest.mark.parametrize("name", GRAPHS)
def test_each_op_trains_and_exports_to_both_formats(name, tmp_path):
    body, weights, opset = GRAPHS[name]
    # A first layer, so that the gradient passes through every op.
    body = "mixed = Conv(x, first_filters) " + re.sub(r"\bx\b", "mixed", body)
    file = write(tmp_path / "model.onnx", body, {**weights, "first_filters": (3, 3, 1, 1)}, opset=opset)
    embedding_size = open_foreign(file, preprocessing="insightface").architecture.embedding_size
    settings = {"backbone": "OnnxNet", "image_size": SIDE, "embedding_size": embedding_size, "lr": 0.01}
    trained = train(tmp_path / "run", pretrained=file, preprocessing="insightface", train_num=2, **settings)
    assert open_checkpoint(trained).manifest.progress.skipped_steps == 0
    pixels = np.random.default_rng(0).integers(0, 256, (3, SIDE, SIDE, 3), np.uint8)
    expected = plsc.load(trained, mirror=False).embed(pixels)
    for kind in ("onnx", "paddle"):
        flags = [f"--checkpoint_dir={trained}", f"--export_type={kind}", f"--output_dir={tmp_path / kind}"]
        assert run("export", flags) == 0
        np.testing.assert_allclose(
            plsc.load(tmp_path / kind, mirror=False).embed(pixels), expected, atol=1e-4
        )
    found = by_the_documented_snippet(tmp_path / "paddle", preprocess(pixels))
    np.testing.assert_allclose(unit_rows(found), expected, atol=1e-4)


def by_the_documented_snippet(folder, images):
    text = (ROOT / "docs/guides/export.md").read_text()
    snippet = next(
        each for each in re.findall(r"```py\n(.*?)```", text, re.DOTALL) if "create_predictor" in each
    )
    names = {"images": images}
    exec(snippet.replace("model/FresResNet50", f"{folder}/OnnxNet"), names)
    return names["embeddings"]


def test_a_length_of_zero_has_a_gradient(tmp_path):
    body = "a = Conv(x, w) r = Relu(a) n = ReduceL2<axes=[1]>(r) m = Clip(n, least) y = Div(r, m)"
    file = write(tmp_path / "model.onnx", body, {"w": (2, 3, 1, 1), "least": 1e-6})
    settings = {"backbone": "OnnxNet", "image_size": SIDE, "preprocessing": "insightface", "train_num": 3}
    assert (
        open_checkpoint(train(tmp_path / "run", pretrained=file, **settings)).manifest.progress.skipped_steps
        == 0
    )


def test_no_op_is_left_untried():
    text = " ".join(body for body, _, _ in GRAPHS.values()) + CLASS_TOKEN
    assert [op for op in OPS if f" {op}(" not in text and f" {op}<" not in text] == []


@pytest.mark.parametrize("batch", [1, 3])
def test_a_fixed_batch_takes_any_number_of_images(batch, tmp_path):
    assert_translates(write(tmp_path / "model.onnx", CLASS_TOKEN, attention_weights(batch), batch), batch)


def test_channels_last_with_external_data(tmp_path):
    body = "t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w)"
    saving = {"save_as_external_data": True, "size_threshold": 0}
    assert_translates(write(tmp_path / "m.onnx", body, {"w": (4, 3, 2, 2)}, image=f"{SIDE},5,3", **saving))


def test_it_trains_resumes_without_its_file_and_exports(tmp_path):
    body = "z = Sub(x, mean) d = Div(z, deviation) " + CLASS_TOKEN.replace("(x, w)", "(d, w)")
    levels = {"mean": [[[120.0]], [[125.0]], [[130.0]]], "deviation": 60.0}
    file = write(tmp_path / "model.onnx", body, attention_weights(3) | levels, 3)
    before = open_foreign(file).backbone_weights()
    settings = {"backbone": "OnnxNet", "image_size": SIDE, "batch_size": 8, "train_num": 4, "lr": 0.5}
    whole = train(tmp_path / "whole", pretrained=file, save_interval_step=2, **settings)
    file.unlink()
    resumed = train(tmp_path / "resumed", resume=True, checkpoint_dir=whole / "step-00000002", **settings)
    assert_same_weights(whole, resumed)
    after = open_checkpoint(whole).backbone_weights()
    assert [values.ravel().tolist() for key, values in before.items() if (after[key] == values).all()] == [
        [120, 125, 130]
    ]
    # An export is refused if its embeddings depend on the batch, as they would with three class tokens.
    assert (
        run("export", [f"--checkpoint_dir={whole}", "--export_type=onnx", f"--output_dir={tmp_path}/e"]) == 0
    )
    pixels = np.random.default_rng(0).integers(0, 256, (4, SIDE, SIDE, 3), np.uint8)
    together = plsc.load(whole).embed(pixels)
    exported = plsc.load(tmp_path / "e")
    np.testing.assert_allclose([exported.embed([each])[0] for each in pixels], together, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Floor(x) y = LRN<size=3>(a)", "cannot translate the ops Floor, LRN$"),
        ("a = Cast<to=7>(x) y = Cast<to=1>(a)", "the op Cast of a makes int64 numbers"),
        ("y = Conv(x, x)", "the op Conv of y has an input, number 2, that depends on the image"),
        ("y = Transpose<perm=[1,0,2,3]>(x)", "one embedding for each image"),
    ],
)
def test_what_is_not_translated_is_named(body, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_foreign(write(tmp_path / "model.onnx", body), input_mean=[0], input_std=[1])


def test_a_wrong_translation_is_refused_before_the_first_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(OPS, "Relu", OPS["Abs"])
    file = write(tmp_path / "model.onnx", "y = Relu(x)")
    train(tmp_path / "run", 2, pretrained=file, preprocessing="imagenet", backbone="OnnxNet", image_size=SIDE)
    assert "differ from onnxruntime's" in capsys.readouterr().err
    assert not list((tmp_path / "run").glob("step-*"))
