"""Other trainers' weights, against the embeddings that their own code gives."""

import os
import pickle
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy

import plsc
from plsc.backbones import Architecture
from plsc.backbones.embedder import WeightsEmbedder
from plsc.checkpoint import open_checkpoint
from plsc.commands import run
from plsc.convert import open_foreign
from plsc.convert.from_torch import open_torch
from plsc.convert.torch_files import read_torch, write_state_dict
from plsc.errors import UserError
from tests.backbones.weights import random_images
from tests.convert.cases import Case
from tests.evaluation import direct
from tests.export.checkpoints import write_checkpoint
from tests.training.runs import metrics, train

TORCH = ("arcface_torch_r18", "arcface_torch_mbf", "arcface_torch_vit_t", "adaface_ir_18")
PADDLE = ("arcface_paddle_mobilefacenet", "arcface_paddle_r50_dynamic", "arcface_paddle_r50_static")


def convert(weights, output, *flags):
    assert run("convert", [str(weights), f"--output_dir={output}", *flags]) == 0
    return open_checkpoint(output)


def export(run_folder, kind, output):
    assert (
        run("export", [f"--checkpoint_dir={run_folder}", f"--export_type={kind}", f"--output_dir={output}"])
        == 0
    )
    return next(output.iterdir())


@pytest.mark.parametrize("name", TORCH + PADDLE)
def test_the_embeddings_are_the_originals(name, tmp_path):
    case = Case(name)
    checkpoint = convert(case.write(tmp_path), tmp_path / "run")
    case.check(checkpoint)
    centers = case.arrays.get("head.kernel", case.arrays.get("dist@fc@rank@00000.w"))
    if centers is not None:
        assert np.array_equal(checkpoint.centers()[:, 0], centers.T)
    if name.startswith("arcface_torch"):
        back = read_torch(export(tmp_path / "run", "arcface_torch", tmp_path / "back"))
        assert {key: each.shape for key, each in back.items()} == {
            key: each.shape for key, each in case.arrays.items()
        }


def merged(file):
    """With each batch norm that follows a convolution or a linear layer merged into it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(file.with_name("merged.onnx"))
    onnxruntime.InferenceSession(file, options)
    return file.with_name("merged.onnx")


@pytest.mark.system
@pytest.mark.parametrize("name", TORCH[:3])
def test_onnx_with_its_batch_norms_merged_or_not(name, tmp_path):
    case = Case(name)
    convert(case.write(tmp_path), tmp_path / "run")
    whole = export(tmp_path / "run", "onnx", tmp_path / "onnx")
    for file in (whole, merged(whole)):
        converted = convert(file, tmp_path / file.stem)
        case.check(converted, 1e-4)
        assert converted.architecture == open_checkpoint(tmp_path / "run").architecture
    model = onnx.load(whole)
    next(node for node in model.graph.node if node.op_type in ("PRelu", "Softmax")).CopyFrom(
        onnx.helper.make_node("Tanh", *(each[:1] for each in ends(model)))
    )
    onnx.save(model, whole)
    assert open_foreign(whole).architecture.backbone == "OnnxNet"


def ends(model):
    node = next(node for node in model.graph.node if node.op_type in ("PRelu", "Softmax"))
    return list(node.input), list(node.output)


@pytest.fixture(scope="module")
def small_onnx(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    write_checkpoint(folder / "run", Architecture("MobileFaceNet", 8, (32, 16)))
    return open_checkpoint(folder / "run"), merged(export(folder / "run", "onnx", folder / "onnx"))


@pytest.mark.system
def test_tuning_a_merged_model_starts_from_the_same_function(small_onnx, tmp_path):
    original, file = small_onnx
    settings = {
        "backbone": "MobileFaceNet",
        "image_size": "32x16",
        "batch_size": 128,
        "train_num": 1,
        "lr": 0,
    }
    tuned = open_checkpoint(train(tmp_path, pretrained=file, center_init="mean", **settings))
    images = random_images(4, 32)[..., :16].copy()
    # One step has moved the statistics a tenth of the way to a batch's.
    for found, expected in zip(tuned.embedder()(images), original.embedder()(images), strict=True):
        assert direct.unit(found) @ direct.unit(expected) > 0.99
    assert metrics(tmp_path)[0]["embedding_norm"] > 0


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (
            "arcface_torch_mbf",
            lambda a: a.pop("layers.3.layers.1.layers.0.layers.2.weight"),
            "layers.3.layers.1.layers.0.layers.2.weight is missing",
        ),
        (
            "arcface_torch_mbf",
            lambda a: a.update({"extra.weight": np.ones(3, "f")}),
            "extra.weight is left over",
        ),
        (
            "arcface_torch_mbf",
            lambda a: a.update({"features.layers.3.bias": np.ones(3, "f")}),
            r"features.layers.3.bias has shape \[3\]",
        ),
        (
            "arcface_torch_r18",
            lambda a: a.update({"layer4.2.prelu.weight": np.ones(3, "f")}),
            "IResNet of 9 units",
        ),
        ("arcface_torch_mbf", lambda a: (a.clear(), a.update(w=np.ones(3, "f"))), "the network is unknown"),
        (
            "arcface_paddle_mobilefacenet",
            lambda a: a.pop("batch_norm2d_7.w_2"),
            "batch_norm2d_7.w_2 is missing",
        ),
        (
            "arcface_paddle_mobilefacenet",
            lambda a: a.update({"dist@fc@rank@00002.w": np.ones((128, 3), "f")}),
            "rank 1 is not beside",
        ),
    ],
)
def test_what_does_not_fit_is_named(name, edit, message, tmp_path):
    plsc.init()
    case = Case(name)
    edit(case.arrays)
    with pytest.raises(UserError, match=message):
        open_foreign(case.write(tmp_path)).backbone_weights()


def test_wrappers_safetensors_and_several_ranks(tmp_path):
    case = Case("arcface_torch_mbf")
    safetensors.numpy.save_file(
        {f"module.{key}": each for key, each in case.arrays.items()}, tmp_path / "m.safetensors"
    )
    centers = np.random.default_rng(0).normal(size=(11, 512)).astype("float32")
    for rank, rows in enumerate(np.array_split(centers, 3)):
        write_state_dict(tmp_path / f"softmax_fc_gpu_{rank}.pt", {"weight": rows})
    checkpoint = convert(tmp_path / "m.safetensors", tmp_path / "run")
    case.check(checkpoint)
    assert np.array_equal(checkpoint.centers()[:, 0], centers)
    assert run("convert", [f"{tmp_path}/m.safetensors", f"--output_dir={tmp_path}/run"]) == 2


def test_each_channels_level_stays_with_its_channel(tmp_path):
    case = Case("arcface_paddle_mobilefacenet")
    flags = "--channel_order=BGR", "--input_mean=120,127.5,135", "--input_std=60,70,80"
    checkpoint = convert(case.write(tmp_path), tmp_path / "run", *flags)
    pixels = case.images * np.array([60, 70, 80])[:, None, None] + np.array([120, 127.5, 135])[:, None, None]
    case.images = (pixels[:, ::-1] / 127.5 - 1).astype("float32")
    case.check(checkpoint)


@pytest.mark.system
@pytest.mark.parametrize("name", ["arcface_torch_r18", "arcface_torch_vit_t"])
def test_pdparams_of_plsc_2_4(name, tmp_path):
    case = Case(name)
    saved = {"StructuredToParameterName@@": {}}
    for key, values in case.arrays.items():
        key = (
            key.replace("running_mean", "_mean")
            .replace("running_var", "_variance")
            .replace("prelu.w", "prelu._w")
        )
        saved |= {} if "tracked" in key else {key: values.T if values.ndim == 2 else values}
    (tmp_path / "model.pdparams").write_bytes(pickle.dumps(saved, 4))
    case.check(convert(tmp_path / "model.pdparams", tmp_path / "run"))


def test_cvlfaces_colour_order_is_read_or_asked_for(tmp_path):
    arrays = Case("adaface_ir_18").arrays
    named = {key.replace("model.", "net."): each for key, each in arrays.items() if key.startswith("model.")}
    file = tmp_path / "model.safetensors"
    safetensors.numpy.save_file(named, file)
    with pytest.raises(UserError, match="--channel_order"):
        open_foreign(file)
    assert open_foreign(file, channel_order="BGR").architecture.channel_order == "BGR"
    (tmp_path / "model.yaml").write_text("input_size: [3, 112, 112]\ncolor_space: RGB\n")
    assert open_foreign(file).architecture.channel_order == "RGB"


def test_a_state_dict_is_found_under_any_key(tmp_path):
    state = Case("arcface_torch_mbf").arrays
    saved = {
        "epoch": 7,
        "run": {"net_state_dict": state},
        "optimizer": {"state": {0: {"buffer": np.ones(3)}}},
    }
    assert open_torch(tmp_path / "7.ckpt", saved, False).architecture.backbone == "mbf"
    with pytest.raises(UserError, match=r"'run\.net_state_dict' and 'ema'"):
        open_torch(tmp_path / "7.ckpt", {**saved, "ema": state}, False)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_of_a_file_is_run(tmp_path):
    content = pickle.dumps(MakesAFolder(tmp_path / "ran"))
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", content)
    (tmp_path / "old.pth").write_bytes(content)
    (tmp_path / "24").mkdir()
    (tmp_path / "24/fc.w_0.pdparam").write_bytes(content)
    (tmp_path / "text.onnx").write_text("not a model")
    for name in ("model.pt", "old.pth", "24", "text.onnx"):
        with pytest.raises(UserError, match=name):
            open_foreign(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_squeeze_excitation(fresh_program):
    import paddle

    from plsc import scope
    from plsc.backbones.iresnet import SqueezeExcitation

    layer = SqueezeExcitation(32, "NCHW")
    x = np.random.default_rng(0).normal(1, 1, (2, 32, 3, 4)).astype("float32")
    out = layer(paddle.assign(x))
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    first, second = (
        scope.read(each.weight.name)[:, :, 0, 0].astype(float) for each in (layer.squeeze, layer.excite)
    )
    gates = 1 / (1 + np.exp(-np.maximum(x.mean((2, 3)) @ first.T, 0) @ second.T))
    np.testing.assert_allclose(executor.run(fetch_list=[out])[0], x * gates[:, :, None, None], atol=1e-6)


@pytest.mark.peers
@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorchs_own_files(tmp_path, is_zip):
    import argparse

    import torch

    case = Case("arcface_torch_mbf")
    state = {key: torch.from_numpy(each) for key, each in case.arrays.items()}
    state["features.layers.2.weight"] = torch.nn.Parameter(state["features.layers.2.weight"].T.contiguous().T)
    centers = torch.randn(7, 512).bfloat16()
    for rank, rows in enumerate((centers[:4], centers[4:])):
        saved = {
            "state_dict_backbone": state,
            "state_dict_softmax_fc": {"weight": rows},
            "flags": argparse.Namespace(a=1),
        }
        torch.save(saved, tmp_path / f"checkpoint_gpu_{rank}.pt", _use_new_zipfile_serialization=is_zip)
    checkpoint = convert(tmp_path, tmp_path / "run")
    case.check(checkpoint)
    assert np.array_equal(checkpoint.centers()[:, 0], centers.float())
    back = torch.load(export(tmp_path / "run", "arcface_torch", tmp_path / "back"), weights_only=True)
    assert all(torch.equal(back[key], each) for key, each in state.items() if each.ndim)


@pytest.mark.system
def test_a_models_own_input_is_honoured_by_training_and_every_export(tmp_path):
    own = {
        "input_mean": "100,110,120",
        "input_std": "50,60,70",
        "channel_order": "BGR",
        "image_size": "20x12",
    }
    checkpoint = open_checkpoint(
        train(
            tmp_path / "run", backbone="SmallNet", train_num=2, rotation_jitter=5, low_resolution=0.5, **own
        )
    )
    pixels = direct.save_image(tmp_path / "a.png", direct.noisy_views(1, 1, 20)[0, 0][:, :12])
    fed = ((pixels[..., ::-1] - [100.0, 110, 120]) / [50, 60, 70]).transpose(2, 0, 1)[None].astype("float32")
    plain = WeightsEmbedder(Architecture("SmallNet", 8, (20, 12)), checkpoint.backbone_weights())
    export(tmp_path / "run", "paddle", tmp_path / "p")
    for model in (
        [f"--checkpoint_dir={tmp_path}/run"],
        [f"--onnx_file={export(tmp_path / 'run', 'onnx', tmp_path / 'o')}"],
        [f"--model_file={tmp_path}/p/SmallNet.json", f"--params_file={tmp_path}/p/SmallNet.pdiparams"],
    ):
        assert (
            run(
                "inference",
                [*model, f"--image_path={tmp_path}/a.png", f"--output={tmp_path}/a.npz", "--mirror=False"],
            )
            == 0
        )
        np.testing.assert_allclose(
            np.load(tmp_path / "a.npz")["embeddings"][0], direct.unit(plain(fed)[0]), atol=1e-5
        )
    assert (
        run(
            "export",
            [f"--checkpoint_dir={tmp_path}/run", "--export_type=arcface_torch", f"--output_dir={tmp_path}/t"],
        )
        == 2
    )
