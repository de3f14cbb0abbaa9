"""The hub's ResNets and ViTs, against the features that their own libraries give."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy

import plsc
from plsc.checkpoint import open_checkpoint
from plsc.commands import run
from plsc.convert import open_foreign
from plsc.data import preprocess
from plsc.errors import UserError
from plsc.settings.values import sides
from tests.convert import hub_cases
from tests.convert.hub_cases import tune, written
from tests.training.runs import assert_same_weights, metrics

DINO = "small_Dinov2WithRegistersModel"
RESNET = "small_resnet18"


def check_features(source, case, tolerance, stride=1):
    for size, expected in case["features"]:
        model = plsc.load(source, image_size=size)
        found = model.embedder(preprocess(hub_cases.pixels(*sides(model.preprocessing.image_size))))
        np.testing.assert_allclose(found[:, ::stride], expected, rtol=0, atol=tolerance)
        assert not model.preprocessing.mirror


@pytest.mark.parametrize("name", hub_cases.names("small_*"))
def test_each_form_gives_its_librarys_features(name, tmp_path):
    check_features(written(name, tmp_path), hub_cases.described(name), 2e-5)


def test_a_resnets_filters_get_one_length_so_that_one_rate_suits_all(tmp_path):
    weights = open_foreign(written(RESNET, tmp_path)).backbone_weights()
    lengths = [np.linalg.norm(each) / np.sqrt(len(each)) for each in weights.values() if each.ndim == 4]
    assert len(lengths) > 10 and lengths == pytest.approx([1] * len(lengths), abs=1e-5)


@pytest.mark.hub
@pytest.mark.parametrize("name", hub_cases.names("published_*"))
def test_a_published_model_gives_its_librarys_features(name):
    case = hub_cases.described(name)
    check_features(f"hf:{case['name']}", case, 1e-4, hub_cases.STRIDE)


@pytest.mark.hub
def test_a_wrong_name_is_one_line(tmp_path, capfd):
    assert run("convert", ["hf:timm/resnet18.no_such_tag", f"--output_dir={tmp_path}"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "hf:timm/resnet18.no_such_tag: the hub has no such model" in line


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "words"), [("hf:owner/name", "not in the cache"), ("hf:a/b/c", "OWNER/NAME")]
)
def test_no_network_is_one_line(name, words, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "plsc", "convert", name, f"--output_dir={tmp_path}/run"],
        env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and words in line


def edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return edit


def edit_tensors(change):
    def edit(folder):
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        change(tensors)
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")

    return edit


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (DINO, edit_config(model_type="swin"), "is a swin, and only"),
        (DINO, edit_config(hidden_act="silu"), "hidden_act is silu"),
        (DINO, lambda folder: (folder / "preprocessor_config.json").unlink(), "--input_mean"),
        (DINO, lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (DINO, edit_tensors(lambda each: each.pop("layernorm.bias")), "norm.bias is missing"),
        (DINO, edit_tensors(lambda each: each.pop("embeddings.cls_token")), "cls_token' is missing"),
        (RESNET, edit_config(architecture="resnet50_gn"), "is a resnet50_gn"),
        (RESNET, edit_config(model_args={"output_stride": 16}), "output_stride"),
        (RESNET, edit_tensors(lambda each: each.update(extra=np.ones(2, "f"))), "extra is left over"),
        (RESNET, lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "no model.safetensors"),
    ],
)
def test_what_does_not_fit_is_named(name, edit, message, tmp_path):
    folder = written(name, tmp_path)
    edit(folder)
    with pytest.raises(UserError, match=message):
        open_foreign(folder).backbone_weights()


@pytest.mark.system
def test_a_transformer_tunes_at_other_sizes_resumes_and_exports(tmp_path):
    assert run("convert", [str(written(DINO, tmp_path)), f"--output_dir={tmp_path}/converted"]) == 0
    sizes = {"image_size": "16x24", "embedding_size": 10, "save_interval_step": 2}
    whole = tune(tmp_path / "converted", tmp_path / "whole", **sizes)
    direct = tune(tmp_path / "model", tmp_path / "direct", **sizes)
    assert_same_weights(whole, direct)
    resumed = tune(None, tmp_path / "resumed", resume=True, checkpoint_dir=whole.with_name("step-00000002"))
    assert_same_weights(whole, resumed)
    assert open_checkpoint(whole).settings["optimizer"] == "adamw"
    assert (
        run("export", [f"--checkpoint_dir={whole}", "--export_type=onnx", f"--output_dir={tmp_path}/e"]) == 0
    )
    assert plsc.load(tmp_path / "e").embed(hub_cases.pixels(30, 30)).shape == (2, 10)


def test_a_transformers_norms_and_biases_do_not_decay(tmp_path):
    """With so large an epsilon, AdamW moves nothing but by its decay."""
    folder = written(DINO, tmp_path)
    before = open_foreign(folder).backbone_weights()
    settings = {"adam_epsilon": 1e9, "lr": 1.6, "weight_decay": 1, "train_num": 1, "warmup_num": 0}
    after = open_checkpoint(tune(folder, tmp_path / "run", image_size=16, **settings)).backbone_weights()
    for key, values in before.items():
        kept = 1 if values.ndim == 1 else 1 - 1.6 * 32 / 512 * 0.25
        np.testing.assert_allclose(after[key], kept * values, atol=1e-6, err_msg=key)


def test_a_frozen_resnet_trains_its_new_projection_alone(tmp_path):
    folder = written(RESNET, tmp_path)
    settings = {"image_size": 32, "embedding_size": 6, "freeze_backbone": True, "save_interval_step": 2}
    last = open_checkpoint(tune(folder, tmp_path / "run", **settings))
    after = last.backbone_weights()
    earlier = open_checkpoint(tmp_path / "run/step-00000002").backbone_weights()
    assert not np.allclose(after.pop("projection.weight"), earlier["projection.weight"])
    np.testing.assert_equal(after, open_foreign(folder).backbone_weights())


def test_centres_start_from_the_embeddings_that_training_sees(tmp_path):
    """A new batch norm's stored statistics leave the features' large mean in, and a batch's take it out."""
    plain = {"random_crop": 0, "color_jitter": 0, "random_mirror": False, "lr": 0, "save_interval_step": 1}
    plain |= {"backbone": "tests.training.tiny_nets:BehindANorm", "image_size": 8, "fit_to_data": False}
    angles = []
    for offset in (0, 100):
        last = tune(None, tmp_path / str(offset), backbone_args={"offset": offset}, **plain)
        angles.append(metrics(last.parent)[0]["center_angle"])
    assert angles[1] == pytest.approx(angles[0], abs=0.01) and angles[1] < 80
    # The stored statistics have moved by the steps alone.
    first = open_checkpoint(last.with_name("step-00000002")).backbone_weights()
    assert first["norm._mean"].mean() == pytest.approx(100 * (1 - 0.9**2), abs=1)


@pytest.mark.system
def test_paddles_own_models_are_backbones(tmp_path):
    settings = {"backbone": "paddle.vision.models:resnet18", "backbone_args": {"num_classes": 0}}
    last = tune(None, tmp_path, **settings, image_size=16, embedding_size=6, train_num=1, batch_size=8)
    assert plsc.load(last).embed(hub_cases.pixels(16, 16)).shape == (2, 6)


def test_a_timm_model_that_transformers_saved(tmp_path):
    folder = written(RESNET, tmp_path)
    edit_config(model_args=None, model_type="timm_wrapper")(folder)
    check_features(folder, hub_cases.described(RESNET), 2e-5)


def test_tuning_and_exporting_keep_the_crop_of_a_square_model(tmp_path):
    folder = written(RESNET, tmp_path)
    assert plsc.load(folder, image_size=(32, 16)).preprocessing.resizing[1:3] == ("stretch", 1)
    own = plsc.load(folder, image_size=32).preprocessing.resizing
    last = tune(folder, tmp_path / "run", image_size=32, train_num=1)
    assert run("export", [f"--checkpoint_dir={last}", f"--output_dir={tmp_path}/e"]) == 0
    assert own.resize_mode == "crop" and own == plsc.load(tmp_path / "e").preprocessing.resizing
    assert run("convert", [f"{tmp_path}/e", f"--output_dir={tmp_path}/c"]) == 2


class Hub(http.server.BaseHTTPRequestHandler):
    """It knows no revision `v2`, and is silent about everything else."""

    def do_GET(self):
        if "v2" not in self.path:
            return self.server.is_over.wait()
        self.send_response(404)
        self.send_header("X-Error-Code", "RevisionNotFound")
        self.end_headers()


@pytest.mark.system
def test_a_silent_hub_leaves_the_cache_and_a_wrong_revision_is_named(tmp_path):
    cached = tmp_path / "hub/models--own--net"
    shutil.copytree(written(RESNET, tmp_path), cached / "snapshots" / ("5" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("5" * 40)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.is_over = threading.Event()
        threading.Thread(target=server.serve_forever).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        variables |= {"HF_HUB_ETAG_TIMEOUT": "1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        try:
            silent, wrong = (
                subprocess.run(
                    [sys.executable, "-m", "plsc", "convert", name, f"--output_dir={tmp_path}/{at}"],
                    env=os.environ | variables,
                    capture_output=True,
                    text=True,
                    timeout=100,
                )
                for at, name in enumerate(("hf:own/net", "hf:own/net@v2"))
            )
        finally:
            server.is_over.set()
            server.shutdown()
    assert silent.returncode == 0 and "has no revision v2" in wrong.stderr, silent.stderr
