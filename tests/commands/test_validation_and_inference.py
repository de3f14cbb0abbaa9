import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from plsc.backbones import Architecture
from plsc.commands import run
from tests.backbones import reference
from tests.evaluation import direct
from tests.evaluation.sets import write_identification, write_ijb
from tests.export.checkpoints import write_checkpoint
from tests.launching import ROOT, environment, launch

MODELS = {
    "checkpoint": "--checkpoint_dir run",
    "paddle": "--model_file out/SmallNet.json --params_file out/SmallNet.pdiparams",
    "onnx": "--onnx_file out/SmallNet.onnx",
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A run that did not mirror, its exports, the same weights from a run that did, and small sets."""
    folder = tmp_path_factory.mktemp("commands")
    weights = write_checkpoint(folder / "run", Architecture("SmallNet", 16, 8))
    write_checkpoint(folder / "mirrored", Architecture("SmallNet", 16, 8), mirror=True)
    for kind in ("paddle", "onnx"):
        assert (
            run(
                "export",
                [f"--checkpoint_dir={folder}/run", f"--export_type={kind}", f"--output_dir={folder}/out"],
            )
            == 0
        )
    direct.write_pair_list(folder / "data", "toy", direct.noisy_views(30, 2, 8, noise=30))
    direct.write_pair_list(folder / "data/tiny", "pairs", direct.noisy_views(1, 2, 8))
    write_identification(folder / "data/who")
    write_ijb(folder / "data/IJBC")
    return folder, weights


@pytest.fixture
def command(prepared, monkeypatch, capfd):
    monkeypatch.chdir(prepared[0])

    def call(line, status=0):
        capfd.readouterr()
        name, *arguments = line.split()
        assert run(name, arguments) == status
        printed = capfd.readouterr()
        notes = ("Used the checkpoint", "Gave the model", "plsc inference: warning: out: left out")
        complaints = [line for line in printed.err.splitlines() if not line.startswith(notes)]
        assert len(complaints) == (status != 0)
        return printed.err if status else printed.out

    return call


def expected_embeddings(weights, paths, mirror=False):
    images = np.array([np.asarray(Image.open(path)) for path in paths]).transpose(0, 3, 1, 2) / 127.5 - 1
    views = [images, images[..., ::-1]] if mirror else [images]
    return direct.unit(sum(reference.forward("SmallNet", weights, view) for view in views))


def assert_same_scores(found, expected):
    assert list(found) == list(expected)
    for name, summary in expected.items():
        measured = [key for key in summary if key.startswith(("xnorm", "threshold@")) and summary[key]]
        assert found[name] == {**summary, **{key: pytest.approx(summary[key], rel=1e-5) for key in measured}}


ALL_SETS = "--data_dir data --val_targets toy,tiny,who,ijbc --json"


def test_the_score_is_the_same_from_checkpoint_paddle_and_onnx(command):
    scores = {kind: json.loads(command(f"validation {model} {ALL_SETS}")) for kind, model in MODELS.items()}
    assert 0.55 < scores["checkpoint"]["toy"]["accuracy"] < 1 and scores["checkpoint"]["toy"]["std"] > 0
    assert_same_scores(scores["paddle"], scores["checkpoint"])
    assert_same_scores(scores["onnx"], scores["checkpoint"])


@pytest.mark.system
def test_three_ranks_give_the_score_of_one(command, tmp_path):
    # The set `tiny` has two images, so one rank has none.
    flags = f"--checkpoint_dir run {ALL_SETS} --batch_size 4".split()
    launch(3, ROOT / "tools/validation.py", *flags, log_dir=tmp_path)
    logs = [(tmp_path / f"workerlog.{rank}").read_text().splitlines() for rank in range(3)]
    (printed,), (), () = ([line for line in log if line.startswith("{")] for log in logs)
    assert_same_scores(json.loads(printed), json.loads(command("validation " + " ".join(flags))))


@pytest.mark.system
def test_a_machines_first_plot_says_nothing_of_fonts(prepared, tmp_path):
    flags = f"--checkpoint_dir run --data_dir data --val_targets toy --plot_dir {tmp_path}".split()
    fresh = {**environment(), "MPLCONFIGDIR": str(tmp_path / "fonts")}
    command = [sys.executable, ROOT / "tools/validation.py", *flags]
    done = subprocess.run(command, cwd=prepared[0], env=fresh, capture_output=True, text=True, check=True)
    assert (tmp_path / "toy_roc.png").exists() and "fontManager" not in done.stderr


def test_text_output_options_and_plots(command, tmp_path):
    flags = f"--data_dir data --val_targets toy,who --fars 1e-1,0.5 --top_k 2 --plot_dir {tmp_path}/plots"
    pairs, identification = command(f"validation --checkpoint_dir run {flags}").split("who:\n")
    assert [line.split()[0] for line in pairs.splitlines()[1:]] == [
        "accuracy",
        "std",
        "cosine_threshold",
        "xnorm",
        "tar@0.1",
        "tar@0.5",
        "threshold@0.1",
        "threshold@0.5",
        "pairs",
    ]
    assert [line.split()[0] for line in identification.splitlines()] == [
        "rank2",
        "map",
        "probes",
        "identities",
    ]
    assert sorted(file.name for file in (tmp_path / "plots").iterdir()) == ["toy_roc.png", "toy_scores.png"]


@pytest.mark.parametrize(
    ("model", "mirror"),
    [
        *((model, False) for model in MODELS.values()),
        (f"{MODELS['onnx']} --mirror True", True),
        (f"{MODELS['onnx']} {MODELS['paddle']} --export_type paddle", False),
        ("--checkpoint_dir mirrored", True),
        ("--checkpoint_dir mirrored --mirror False", False),
    ],
)
def test_a_folder_is_embedded_as_the_run_was_trained(command, prepared, tmp_path, model, mirror):
    command(f"inference {model} --image_path data/who --output {tmp_path}/new/out.npz --batch_size 5")
    with np.load(tmp_path / "new/out.npz") as saved:
        paths = saved["paths"]
        embeddings = saved["embeddings"]
    assert (
        len(paths) == 46 and paths[0] == "data/who/gallery/person0/0.png" and embeddings.dtype == np.float32
    )
    np.testing.assert_allclose(embeddings, expected_embeddings(prepared[1], paths, mirror), atol=1e-5)


def test_an_onnx_model_from_elsewhere_is_mirrored(command, prepared, tmp_path):
    model = onnx.load("out/SmallNet.onnx")
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "other.onnx")
    printed = command(
        f"inference --onnx_file {tmp_path}/other.onnx --preprocessing insightface --image_path data/p0/0.png"
    )
    expected = expected_embeddings(prepared[1], ["data/p0/0.png"], mirror=True)[0]
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-5)


def test_two_images_are_compared(command, prepared):
    printed = command("inference --checkpoint_dir run --image_path data/p0/0.png --compare data/p1/0.png")
    first, second = expected_embeddings(prepared[1], ["data/p0/0.png", "data/p1/0.png"])
    assert float(printed.removeprefix("cosine similarity")) == pytest.approx(first @ second, abs=1e-5)


def test_a_broken_image_is_named_and_the_old_output_stays(command, tmp_path):
    shutil.copytree("data/p0", tmp_path / "images")
    line = f"inference --checkpoint_dir run --image_path {tmp_path}/images --output {tmp_path}/out.npz"
    command(line)
    old = (tmp_path / "out.npz").read_bytes()
    (tmp_path / "images/2.jpg").write_text("<html>")
    assert "2.jpg: not an image" in command(line, 2) and (tmp_path / "out.npz").read_bytes() == old


def test_cut_model_files_are_refused(command, prepared, tmp_path):
    for suffix, flag, kind in [
        ("json", "model", "paddle"),
        ("pdiparams", "params", "paddle"),
        ("onnx", "onnx", "onnx"),
    ]:
        whole = (prepared[0] / f"out/SmallNet.{suffix}").read_bytes()
        for length in (0, len(whole) // 2):
            (tmp_path / f"cut.{suffix}").write_bytes(whole[:length])
            flags = f"{MODELS[kind]} --{flag}_file {tmp_path}/cut.{suffix} --image_path data/p0/0.png"
            assert f"cut.{suffix}" in command(f"inference {flags}", 2)


ONE_IMAGE = "--image_path data/p0/0.png"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("validation --data_dir data", "give one model"),
        (f"validation {MODELS['onnx']} --checkpoint_dir run", "give one model"),
        ("validation --checkpoint_dir data", "holds no checkpoint"),
        ("validation --checkpoint_dir run --data_dir data --val_targets toy,cfp_fp", "'cfp_fp' in data"),
        ("validation --checkpoint_dir run --val_targets ,", "--val_targets"),
        ("validation --checkpoint_dir run --fars 1", "--fars"),
        ("validation --checkpoint_dir run --fars nan", "--fars"),
        ("validation --checkpoint_dir run --top_k 0", "--top_k"),
        ("validation --checkpoint_dir run --batch_size 0", "--batch_size"),
        ("validation --checkpoint_dir run --mirror maybe", "--mirror"),
        (
            f"validation --checkpoint_dir run {ALL_SETS} --plot_dir data/toy.txt",
            "cannot write in data/toy.txt",
        ),
        (f"validation {MODELS['onnx']} --mislabelled_report r.csv", "has no class centres"),
        (f"inference {ONE_IMAGE} --model_file out/SmallNet.json", "needs both"),
        (f"inference {ONE_IMAGE} --export_type onnx {MODELS['paddle']}", "needs --onnx_file"),
        (f"inference {ONE_IMAGE} --onnx_file out", "is a folder"),
        (f"inference {ONE_IMAGE} --onnx_file absent.onnx", "absent.onnx does not exist"),
        (f"inference {ONE_IMAGE} --onnx_file out/SmallNet.json", "is not an ONNX model"),
        (
            f"inference {ONE_IMAGE} --model_file out/SmallNet.pdiparams --params_file out/SmallNet.json",
            "is not a",
        ),
        (
            f"inference {ONE_IMAGE} --model_file out/SmallNet.json --params_file out/SmallNet.onnx",
            "do not run",
        ),
        (f"inference {ONE_IMAGE} {MODELS['onnx']} --embedding_size 512", "has 16"),
        (f"inference {ONE_IMAGE} {MODELS['onnx']} --output data/p0/1.png", "will not be replaced"),
        (f"inference {ONE_IMAGE} {MODELS['onnx']} --output data", "is a folder"),
        (f"inference {ONE_IMAGE} {MODELS['onnx']} --compare data", "two image files"),
        ("inference --checkpoint_dir run --image_path absent.png", "absent.png does not exist"),
        ("inference --checkpoint_dir run --image_path data", "give --output"),
        ("inference --checkpoint_dir run --image_path out --output o.npz", "has no images"),
    ],
)
def test_mistakes_are_one_line(command, line, message):
    assert message in command(line, 2)


@pytest.mark.system
def test_a_fresh_process_prints_only_json_or_only_one_line(prepared, tmp_path):
    def validate(model, targets):
        flags = f"{model} --data_dir data --val_targets {targets} --json".split()
        line = [sys.executable, ROOT / "tools/validation.py", *flags]
        return subprocess.run(line, cwd=prepared[0], env=environment(), capture_output=True, text=True)

    good = validate(MODELS["paddle"], "toy")
    assert (good.returncode, good.stderr, list(json.loads(good.stdout))) == (0, "", ["toy"])
    # Paddle logs a warning at the first sum of two tensors, which SmallNet does not have.
    write_checkpoint(tmp_path, Architecture("SmallResNet", 16, 8))
    bad = validate(f"--checkpoint_dir {tmp_path}", "absent")
    assert (bad.returncode, bad.stdout, len(bad.stderr.splitlines())) == (2, "", 1)
