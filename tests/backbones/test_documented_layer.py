import re
import sys

import numpy as np
import paddle

from plsc.checkpoint import open_checkpoint
from plsc.commands import run
from tests.evaluation import direct
from tests.launching import ROOT


def test_the_layer_in_the_docs_trains_and_its_export_needs_no_source(tmp_path, monkeypatch):
    source = re.search(
        r"```python\n(# my_net.py.*?)```", (ROOT / "docs/reference/backbones.md").read_text(), re.DOTALL
    )[1]
    (tmp_path / "my_net.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    training = (
        "--config_file quickstart --backbone my_net:Net --image_size 8 --kernels graph --num_workers 0 "
        "--train_unit step --train_num 5 --warmup_num 0 --output run"
    )
    with paddle.static.scope_guard(paddle.static.Scope()):
        assert run("train", training.split()) == 0
    assert run("export", ["--checkpoint_dir=run", "--export_type=paddle", "--output_dir=out"]) == 0
    (tmp_path / "my_net.py").unlink()
    del sys.modules["my_net"]

    pixels = direct.save_image(tmp_path / "a.png", direct.noisy_views(1, 1, 8)[0, 0])
    image = ["--image_path=a.png", "--mirror=False", "--output=a.npz"]
    assert run("inference", ["--checkpoint_dir=run", *image]) == 0
    assert "my_net" not in sys.modules
    assert run("inference", ["--model_file=out/Net.json", "--params_file=out/Net.pdiparams", *image]) == 0
    w = open_checkpoint("run").backbone_weights()
    linear = (pixels.transpose(2, 0, 1).ravel() / 127.5 - 1) @ w["linear.weight"] + w["linear.bias"]
    normed = (linear - w["norm._mean"]) / np.sqrt(w["norm._variance"] + 1e-5) * w["norm.weight"] + w[
        "norm.bias"
    ]
    np.testing.assert_allclose(np.load("a.npz")["embeddings"][0], direct.unit(normed), atol=1e-5)
