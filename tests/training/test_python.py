"""`plsc.train`, with a caller's own data and parts."""

import threading

import numpy as np
import paddle
import pytest

import plsc
from passes import ir
from plsc.checkpoint import open_checkpoint
from plsc.commands import run as command
from plsc.training import program
from tests.launching import ROOT, launch
from tests.people import picture
from tests.training import runs, tokens
from tests.training.runs import assert_same_weights, history, metrics, tensor_files
from tests.training.tokens import drop_one, items, pull_together, train

PARTS = {"transform": drop_one, "extra_loss": pull_together}


class Enough(Exception):
    pass


def stop_at_five(record):
    if record["step"] == 5:
        raise Enough


@pytest.mark.system
@pytest.mark.parametrize("optimizer", ["momentum", "adamw", "adagrad"])
def test_a_resume_is_bit_identical_with_own_parts_and_tables(optimizer, tmp_path):
    same = {**PARTS, "optimizer": optimizer, "holdout_share": 0.2, "weight_decay": 0.05}
    records = []
    whole = train(tmp_path / "whole", on_log=records.append, **same)
    assert records == metrics(whole.output) and "extra_loss" in records[0] and whole.best == whole.last
    assert any(
        key.startswith("lagging/") for key in open_checkpoint(whole.last).manifest.state.read(whole.last)
    )
    with pytest.raises(Enough):
        train(tmp_path / "parts", on_log=stop_at_five, validation_interval_step=2, **same)
    assert runs.saved_steps(tmp_path / "parts")[-1] == 5
    parts = train(tmp_path / "parts", resume=True, num_workers=1, **same)
    assert tensor_files(parts.last) == tensor_files(whole.last)
    assert history(parts.output) == history(whole.output)


def test_the_passes_leave_an_own_tables_numbers_alone(tmp_path, monkeypatch):
    lazy = train(tmp_path / "lazy", weight_decay=0.05, train_num=4)
    monkeypatch.setattr(program.passes, "optimize_tables", lambda *_: [])
    dense = train(tmp_path / "dense", weight_decay=0.05)
    assert_same_weights(train(lazy.output, weight_decay=0.05, resume=True).last, dense.last, 1e-5)


@pytest.mark.system
def test_two_ranks_train_twice_and_one_resumes(tmp_path):
    printed = launch(2, ROOT / "tests/training/tokens.py", tmp_path / "ranks", log_dir=tmp_path / "logs")
    assert "logged 6" in printed and "logged" not in (tmp_path / "logs/workerlog.1").read_text()
    names = {"__module__": "tokens", "__qualname__": "Bag"}  # as the script knew it
    parts = {**PARTS, "backbone": type("Bag", (tokens.Bag,), names)}
    resumed = train(tmp_path / "ranks", resume=True, **parts)
    alone = train(tmp_path / "alone", **parts)
    assert_same_weights(resumed.last, alone.last, 1e-4)
    np.testing.assert_allclose(history(resumed.output), history(alone.output), 1e-4)


@pytest.mark.system
@pytest.mark.parametrize("kind", ["paddle", "onnx"])
def test_a_token_model_exports_embeds_and_shares_a_gallery(kind, tmp_path):
    run = train(tmp_path / "run", train_num=60)
    data = items()
    assert (
        command(
            "export",
            [f"--checkpoint_dir={run.last}", f"--export_type={kind}", f"--output_dir={tmp_path}/out"],
        )
        == 0
    )
    model = plsc.load(run.best)
    exported = plsc.load(tmp_path / "out")
    weights = open_checkpoint(run.last).backbone_weights()
    arrays = [array for array, _ in data]
    raw = (
        weights["table.weight"][np.array(arrays)].mean(1, float) @ weights["linear.weight"]
        + weights["linear.bias"]
    )
    for each in (model, exported):
        np.testing.assert_allclose(each.embed(arrays), raw / np.linalg.norm(raw, axis=1)[:, None], atol=1e-5)
    gallery = plsc.Gallery(model)
    for label in range(30):
        gallery.add(str(label), [arrays[label]])
    gallery.save(tmp_path / "gallery.npz")
    assert (
        plsc.Gallery.load(tmp_path / "gallery.npz", exported).search([arrays[7].tolist()])[0][0].identity
        == "7"
    )
    rows = model.embed(arrays).astype(float)
    labels = np.array([label for _, label in data])
    rank1 = np.mean(labels[(rows @ rows.T - 9 * np.eye(len(data))).argmax(1)] == labels)
    assert plsc.evaluate(model, data)["rank1"] == rank1 > 0.5
    with pytest.raises(plsc.UserError, match=r"input 0 is int64 \[4\], but the model takes int64 \[5\]"):
        exported.embed([[1, 2, 3, 4]])
    with pytest.raises(plsc.UserError, match=r"takes arrays of int64 .*, and not images"):
        plsc.evaluate(model, "generated")


class Neck(paddle.nn.Layer):
    """A batch norm whose scale or bias is frozen, as re-identification models have."""

    def __init__(self, embedding_size, frozen="bias_attr"):
        super().__init__()
        self.linear = paddle.nn.Linear(6, embedding_size)
        self.norm = paddle.nn.BatchNorm1D(embedding_size, **{frozen: paddle.ParamAttr(trainable=False)})
        self.register_buffer("calls", paddle.zeros([1], "int64"))

    def forward(self, x):
        if self.training:
            paddle.assign(self.calls + 1, self.calls)
        return self.norm(self.linear(x))


def train_a_neck(output, **settings):
    data = [(np.random.default_rng(number).normal(size=6), number % 6) for number in range(48)]
    usual = {"embedding_size": 8, "batch_size": 4, "train_num": 4, "num_workers": 0, "log_interval_step": 1}
    return plsc.train(data=data, backbone=Neck, output=output, **usual, **settings)


@pytest.mark.parametrize(("frozen", "value", "other"), [("weight", 1, "bias"), ("bias", 0, "weight")])
def test_half_of_a_batch_norm_can_be_frozen(frozen, value, other, tmp_path):
    run = train_a_neck(tmp_path, backbone_args={"frozen": f"{frozen}_attr"})
    weights = open_checkpoint(run.last).backbone_weights()
    assert (weights[f"norm.{frozen}"] == value).all() and (weights[f"norm.{other}"] != 1 - value).all()


def test_the_step_after_a_skipped_one_gets_its_own_float_arrays(tmp_path):
    calm = metrics(train_a_neck(tmp_path / "a", lr=0, init_loss_scaling=1).output)
    skipping = metrics(train_a_neck(tmp_path / "b", lr=0, init_loss_scaling=1.7e38, decr_ratio=1e-38).output)
    assert skipping[-1]["skipped_steps"] == 1
    assert [each["loss"] for each in skipping[1:]] == [each["loss"] for each in calm[1:]]


def test_a_skipped_step_leaves_a_layers_whole_numbers_alone(tmp_path):
    run = train_a_neck(tmp_path, init_loss_scaling=1.7e38, decr_ratio=1e-38)
    assert metrics(run.output)[-1]["skipped_steps"] == 1
    assert open_checkpoint(run.last).backbone_weights()["calls"] == 3


@pytest.mark.parametrize("ending", [SystemExit, KeyboardInterrupt])
def test_on_log_can_exit_and_the_step_is_saved(ending, tmp_path):
    def end(record):
        if record["step"] == 2:
            raise ending

    with pytest.raises(ending):
        train_a_neck(tmp_path, on_log=end)
    assert runs.saved_steps(tmp_path) == [2]


def test_an_extra_loss_is_added_and_descended(tmp_path):
    def first_step(name, **settings):
        run = train(tmp_path / name, train_num=1, weight_decay=0, **settings)
        return metrics(run.output)[0], open_checkpoint(run.last).backbone_weights()["linear.bias"]

    plain, bias = first_step("plain")
    extra, moved = first_step("extra", extra_loss=lambda embeddings, _: 3 * embeddings[:, 0].mean())
    assert extra["loss"] == pytest.approx(plain["loss"] + extra["extra_loss"], rel=1e-6)
    np.testing.assert_allclose(moved - bias, -3 * extra["lr"] * np.eye(8)[0], atol=1e-6)


def test_an_eager_layer_gives_the_start_values_and_stays_the_callers(tmp_path):
    with ir.dynamic_mode():
        layer = paddle.nn.Sequential(paddle.nn.Linear(3, 7), paddle.nn.Flatten(), paddle.nn.Linear(14, 5))
        layer[0].weight.trainable = False
        before = {key: value.numpy().copy() for key, value in layer.state_dict().items()}
    data = [(np.random.default_rng(n).normal(size=(2, 3)), np.array([n % 4])) for n in range(32)]
    same = {
        "data": data,
        "backbone": layer,
        "batch_size": 8,
        "num_workers": 0,
        "fp16": False,
        "warmup_num": 0,
    }
    whole = plsc.train(output=tmp_path / "whole", train_num=4, **same)
    plsc.train(output=tmp_path / "parts", train_num=2, **same)
    parts = plsc.train(output=tmp_path / "parts", train_num=4, resume=True, **same)
    assert tensor_files(parts.last) == tensor_files(whole.last) and plsc.load(whole.last).embedding_size == 5
    after = open_checkpoint(whole.last).backbone_weights()
    assert (
        np.array_equal(after["0.weight"], before["0.weight"])
        and (after["2.weight"] != before["2.weight"]).any()
    )
    with ir.dynamic_mode():
        np.testing.assert_array_equal(layer[2].weight.numpy(), before["2.weight"])


def test_rgb_arrays_are_images_for_a_built_in_backbone(tmp_path):
    seen = []

    def note(image, rng):
        seen.append((image.dtype, image.shape, rng.random()))
        return image[2:]

    data = [(picture(n % 4, n, side=20), n % 4) for n in range(16)]
    sizes = {"image_size": 16, "batch_size": 8, "train_num": 2, "num_workers": 0, "sample_ratio": 1}
    run = plsc.train("quickstart", data=data, transform=note, output=tmp_path, **sizes)
    assert {each[:2] for each in seen} == {(np.dtype("uint8"), (16, 16, 3))} and len(set(seen)) == len(seen)
    assert open_checkpoint(run.last).num_classes == 4 and plsc.load(run.last).embed([picture(0)]).shape == (
        1,
        128,
    )


def test_a_recipe_names_the_functions_and_the_keywords(tmp_path):
    recipe = tmp_path / "own.yaml"
    recipe.write_text(
        "backbone: tests.training.tokens:Bag\nbackbone_args:\n  rows: 5000\n"
        "transform: tests.training.tokens:drop_one\nextra_loss: tests.training.tokens:pull_together\n"
    )
    live = train(tmp_path / "live", **PARTS)
    named = plsc.train(live.output / "settings.yaml", data=items(), output=tmp_path / "named")
    assert tensor_files(named.last) == tensor_files(live.last)
    assert plsc.train(recipe, data=items(), embedding_size=8, output=tmp_path / "dry", dry_run=True) is None


def changed(index, item):
    return [item if n == index else each for n, each in enumerate(items())]


def fails(image, rng):
    return 1 / 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": changed(200, (np.zeros(4, int), 0))}, r"data\[200\] is int64 \[4\], but that of data\[0\]"),
        ({"data": changed(200, (np.zeros(5, int), -1))}, r"data\[200\] has the label -1"),
        ({"data": changed(9, (np.zeros(5, int), "cat"))}, "has the label 'cat'"),
        ({"data": changed(9, np.zeros(5, int))}, "must be a pair"),
        ({"data": [(np.full(5, np.nan), 0)]}, "not finite"),
        ({"data": iter(items())}, "must have a length"),
        ({"num_classes": 29}, r"data\[29\] has the label 29; labels are 0 to num_classes - 1"),
        ({"data_dir": "."}, "data or data_dir, not both"),
        ({"val_targets": "generated"}, "use holdout_share"),
        ({"backbone": "SmallNet", "backbone_args": {}}, "give a backbone of your own"),
        ({"backbone_args": {"depth": 3}}, "cannot be built from"),
        ({"transform": fails, "num_workers": 1}, r"(?s)ZeroDivisionError.*Traceback.*in fails.*return 1 / 0"),
        ({"transform": lambda tokens, _: tokens[1:]}, r"is int64 \[4\], but it was given int64 \[5\]"),
        ({"transform": lambda x, _, lock=threading.Lock(): x, "num_workers": 1}, "cannot be sent"),  # noqa: B008
        ({"transform": "absent:function"}, "cannot be imported"),
        ({"extra_loss": lambda embeddings, _: embeddings.sum(1)}, r"one number, such as a mean"),
        ({"epochs": 3}, "plsc.train: there is no setting 'epochs'"),
    ],
)
def test_bad_input_is_refused_before_any_step(settings, message, tmp_path):
    with pytest.raises(plsc.UserError, match=message):
        train(tmp_path, **settings)
    assert not runs.saved_steps(tmp_path) and not (
        (tmp_path / "metrics.jsonl").exists() and metrics(tmp_path)
    )


def test_data_that_augments_itself_is_read_afresh_and_resumes(tmp_path):
    class Noisy(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            array, label = super().__getitem__(index)
            return np.append(array[1:], self.reads), label

    data = Noisy(items(4, 3))
    train(tmp_path, data=data, train_num=10)
    assert data.reads > 10 * 12 and train(tmp_path, data=data, resume=True).last.name == "step-00000012"


@pytest.mark.system
def test_images_per_class_reach_the_extra_loss_and_resume_on_other_batches(tmp_path):
    def positives(embeddings, labels):
        return (labels.unsqueeze(0) == labels.unsqueeze(1)).astype("float32").sum(
            1
        ).mean() + 0 * embeddings.mean()

    same = {"images_per_class": 3, "extra_loss": positives}
    whole = train(tmp_path / "whole", **same, train_num=25)
    train(tmp_path / "parts", **same, train_num=7)
    assert tensor_files(train(tmp_path / "parts", **same, train_num=25, resume=True).last) == tensor_files(
        whole.last
    )
    train(tmp_path / "parts", **same, train_num=40, resume=True, batch_size=27)
    assert [record["extra_loss"] for record in metrics(tmp_path / "parts")] == pytest.approx([3] * 40)
    with pytest.raises(plsc.UserError, match="batch_size 12 must be a multiple of images_per_class 5"):
        train(tmp_path / "odd", images_per_class=5)
