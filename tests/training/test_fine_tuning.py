import numpy as np
import paddle
import pytest

import plsc
from plsc.checkpoint import open_checkpoint
from plsc.commands import run
from plsc.commands.train import read_layers
from plsc.data import GeneratedIdentities, preprocess
from plsc.errors import UserError
from plsc.evaluation.protocol import Result
from plsc.training import suggestions
from tests.evaluation import direct
from tests.people import write_people
from tests.training.runs import metrics, read_settings, train, weights

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("pretrained"), train_num=3)


def changed(before, after):
    old, new = (open_checkpoint(each).backbone_weights() for each in (before, after))
    return {key for key in old if not np.array_equal(old[key], new[key])}


OUT = {"out.weight", "out.bias"}
NORM = {f"norm.{name}" for name in ("weight", "bias", "_mean", "_variance")}


@pytest.mark.parametrize(
    ("settings", "moving"),
    [
        ({"freeze_layers": "hidden"}, OUT | NORM),
        ({"freeze_layers": "70%"}, OUT),
        ({"freeze_batch_norm": True}, OUT | {"hidden.weight"}),
    ],
)
def test_what_is_frozen_stays(pretrained, settings, moving, tmp_path):
    assert changed(pretrained, train(tmp_path, pretrained=pretrained, train_num=3, **settings)) == moving


def test_an_unknown_layer_is_refused(tmp_path, capsys):
    train(tmp_path, 2, freeze_layers="body.1")
    assert "some of hidden, norm, out" in capsys.readouterr().err


def test_the_backbones_rate_alone_is_lowered(pretrained, tmp_path):
    start = weights(pretrained)
    settings = {"pretrained": pretrained, "train_num": 1, "warmup_num": 0}
    full, low = (
        weights(train(tmp_path / str(scale), backbone_lr_scale=scale, **settings)) for scale in (1, 0.25)
    )
    np.testing.assert_allclose(low["centers"], full["centers"], atol=1e-6)
    np.testing.assert_allclose(
        4 * (low["out.weight"] - start["out.weight"]), full["out.weight"] - start["out.weight"], atol=1e-6
    )


def test_new_centres_start_at_their_means_and_known_ones_stay(pretrained, tmp_path):
    settings = {"num_classes": 55, "center_init": "mean", "freeze_batch_norm": True, "lr": 0, "train_num": 1}
    tuned = open_checkpoint(train(tmp_path, pretrained=pretrained, **settings))
    source = open_checkpoint(pretrained)
    np.testing.assert_allclose(tuned.centers(0, 53), source.centers(), atol=1e-7)
    rows = source.embedder()(preprocess(GeneratedIdentities(55).images.load(range(54 * 20, 55 * 20, 2), 4)))
    np.testing.assert_allclose(
        tuned.centers(54, 55)[0, 0], direct.unit(sum(map(direct.unit, rows))), atol=1e-5
    )


def test_behind_a_norm_that_trains_the_means_are_of_the_datas_statistics(pretrained, tmp_path):
    settings = {
        "num_classes": 12,
        "center_init": "mean",
        "pretrained_centers": False,
        "lr": 0,
        "train_num": 1,
    }
    tuned = open_checkpoint(train(tmp_path, pretrained=pretrained, **settings))
    own = {key: np.float64(values) for key, values in open_checkpoint(pretrained).backbone_weights().items()}
    images = preprocess(GeneratedIdentities(12).images.load(range(240), 4))
    hidden = images.reshape(240, -1) @ own["hidden.weight"]
    normed = (hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-5) * own["norm.weight"] + own["norm.bias"]
    rows = np.tanh(normed) @ own["out.weight"] + own["out.bias"]
    expected = [direct.unit(sum(map(direct.unit, each[::2]))) for each in np.split(rows, 12)]
    np.testing.assert_allclose(tuned.centers()[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("classes", "given", "expected"),
    [
        (3, [], (8, 1, 200)),
        (40, [], (64, 1, 200)),
        (40_000, [], (64, 0.2048, 25_000)),
        (40_000, ["--batch_size=800"], (800, 0.2048, 10_000)),
    ],
)
def test_the_recipe_fits_the_data(classes, given, expected):
    layers = read_layers(["--config_file=finetune", "--pretrained=x", "--data_dir=y", *given])
    suggestions.from_the_data(layers, GeneratedIdentities(classes), 1)
    settings = layers.settings
    assert (settings.batch_size, settings.sample_ratio, settings.train_num.count) == expected


@pytest.mark.parametrize(
    ("given", "rate", "is_frozen"),
    [
        ({"batch_size": 16}, 1.5e-4, True),
        ({"batch_size": 64}, 3e-4, True),
        ({"batch_size": 64, "accumulate_steps": 4}, 3e-4, True),
        ({"batch_size": 16, "optimizer": "momentum"}, 0.2 * 16 / 512 / 4, False),
    ],
)
def test_the_recipe_fits_the_network_and_resumes_so(given, rate, is_frozen, pretrained, tmp_path):
    settings = {"use_synthetic_dataset": True, "num_classes": 53, "num_workers": 0, "warmup_num": 0}
    settings |= {"backbone": "tests.training.tiny_nets:TinyNet", "log_interval_step": 1, "resume": True}
    for steps in (1, 2):
        plsc.train("finetune", pretrained=pretrained, output=tmp_path, train_num=steps, **settings, **given)
    assert metrics(tmp_path)[0]["lr"] / 4 == pytest.approx(rate)
    assert changed(pretrained, tmp_path).isdisjoint(NORM) == is_frozen


def test_whitening_equals_float64_for_the_embeddings_and_the_centres(tmp_path, monkeypatch, caplog):
    people = write_people(tmp_path / "people", range(6), range(5), side=16)
    usual = {"data_dir": people, "train_num": 3, "num_workers": 0, "holdout_share": 0, "val_targets": []}
    small = {"backbone": "SmallNet", "image_size": 16, "embedding_size": 8, "batch_size": 10, "fp16": False}
    start = plsc.train(**usual, **small, output=tmp_path / "start").last
    plain = plsc.train("finetune", **usual, pretrained=start, whiten=False, output=tmp_path / "plain").last
    white = plsc.train("finetune", **usual, pretrained=start, output=tmp_path / "white").last
    before, after = (
        plsc.load(each, mirror=False).embed(sorted(people.glob("*/*"))) for each in (plain, white)
    )
    rows = before.astype(float).reshape(6, 5, 8)
    within = np.cov((rows - rows.mean(1, keepdims=True)).reshape(30, 8).T, bias=True)
    mean = rows.mean((0, 1))
    metric = np.linalg.inv(within + np.outer(mean, mean) + 2 * np.trace(within) / 8 * np.eye(8))
    mapped = direct.unit(before @ np.linalg.cholesky(metric))
    np.testing.assert_allclose(after @ after.T, mapped @ mapped.T, atol=1e-4)
    means = direct.unit(after.reshape(6, 5, 8).mean(1))
    np.testing.assert_allclose(open_checkpoint(white).centers()[:, 0], means, atol=1e-4)
    longer = usual | {"train_num": 4, "resume": True, "lr": 0}
    assert not changed(white, plsc.train("finetune", **longer, output=tmp_path / "white").last)
    plsc.train("finetune", **usual, whiten=True, resume=True, output=tmp_path / "plain")
    assert "is not whitened" in caplog.text
    scores = ({"map": score, "std_map": 0.01} for score in (0.5, 0.7, 0.6))
    monkeypatch.setattr("plsc.evaluation.PairTarget.evaluate", lambda *_: Result(next(scores)))
    judged = usual | {"val_targets": ["generated"], "validation_interval_step": 3}
    assert not changed(
        plain, plsc.train("finetune", **judged, pretrained=start, output=tmp_path / "worse").last
    )
    assert metrics(tmp_path / "worse")[-1]["validation"]["generated"]["map"] == 0.7
    with pytest.raises(UserError, match="whiten changes the embeddings"):
        plsc.train("finetune", **usual, pretrained=start, teacher=start, whiten=True, output=tmp_path / "no")


@pytest.mark.parametrize("kernels", ["graph", "native"])
def test_health_equals_float64(kernels, fresh_program):
    head = plsc.LargeScaleClassifier(300, 8, 1.0, kernels=kernels)
    labels = np.arange(40) * 7
    x = paddle.static.data("x", [40, 8])
    y = paddle.static.data("y", [40], "int64")
    loss = head(x, y)
    health = head.health()
    plsc.minimize(paddle.optimizer.SGD(0.0), loss)
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    centers = np.array(list(map(direct.unit, head.centers().astype(float))))
    features = 3 * centers[labels] + np.random.default_rng(0).normal(0, 0.8, (40, 8))
    found = executor.run(
        feed={"x": features.astype("float32"), "y": labels}, fetch_list=list(health.values())
    )
    units = np.array(list(map(direct.unit, features)))
    cosines = units @ centers.T
    expected = {
        "train_accuracy": np.mean(cosines.argmax(1) == labels),
        "embedding_norm": np.linalg.norm(features, axis=1).mean(),
        "center_angle": np.degrees(np.arccos(cosines[np.arange(40), labels])).mean(),
        "pair_similarity": np.abs((units * np.roll(units, 1, 0)).sum(1)).mean(),
    }
    assert dict(zip(health, map(float, found), strict=True)) == pytest.approx(expected, rel=1e-5)
    assert 0.2 < expected["train_accuracy"] < 0.9


def test_a_run_that_goes_wrong_says_so(tmp_path, capsys):
    constant = {"backbone": "tests.training.own_layers:Constant", "lr": 0, "scale": 1}
    train(tmp_path, **constant, train_num=110, log_interval_step=10)
    warned = capsys.readouterr().err
    assert warned.count("have collapsed") == warned.count("not falling") == 1
    assert metrics(tmp_path)[-1]["pair_similarity"] == pytest.approx(1)


def test_extends(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/ms1mv3_r50.yaml").write_text(
        "extends: ms1mv3_r50\ndata_dir: faces\nlr: 0.5\noutput: theirs\n"
    )
    (tmp_path / "mine.yaml").write_text("extends: base/ms1mv3_r50.yaml\nlr: 0.25\ntrain_unit: step\n")
    found, original = (
        read_settings([f"--config_file={each}", "--seed=3"])
        for each in (tmp_path / "mine.yaml", "quickstart")
    )
    assert (found.backbone, found.lr, found.data_dir, found.num_classes) == (
        "FresResNet50",
        0.25,
        ["faces"],
        None,
    )
    assert (found.output, found.train_num.unit, found.seed, original.output) == (
        "output/mine",
        "epoch",
        3,
        "output/quickstart",
    )
    for text, message in (
        ("extends: mine.yaml", "would extend itself"),
        ("extends: finetun", "line 1: extends .* did you mean finetune"),
    ):
        (tmp_path / "base/mine.yaml").write_text(text.replace("mine", "../mine"))
        (tmp_path / "mine.yaml").write_text("extends: base/mine.yaml")
        with pytest.raises(UserError, match=message):
            read_settings([f"--config_file={tmp_path}/mine.yaml"])
    assert run("train", ["--config_file=finetune", "--data_dir=faces"]) == 2
