import json

import numpy as np
import pytest
from PIL import Image
from visualdl import LogReader

from plsc.checkpoint import open_checkpoint, saving
from plsc.commands import run
from plsc.data import GeneratedIdentities, index_cache
from tests.launching import ROOT
from tests.training.runs import flags, history, metrics, read_settings, saved_steps, train, weights


def people(folder, names):
    images = GeneratedIdentities(26, 4).images
    for name in names:
        (folder / name).mkdir(parents=True)
        first = 4 * (ord(name) - ord("a"))
        for number, pixels in enumerate(images.load(range(first, first + 4), 8)):
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return {"data_dir": folder, "num_classes": None, "sample_ratio": 0.5}


@pytest.fixture(scope="module")
def validated(tmp_path_factory):
    return train(
        tmp_path_factory.mktemp("validated"),
        backbone="SmallNet",
        image_size=24,
        embedding_size=32,
        num_classes=100,
        batch_size=16,
        lr=1,
        train_num=210,
        decay_boundaries=150,
        log_interval_step=20,
        do_validation_while_train=True,
        validation_interval_step=70,
        max_num_last_checkpoint=1,
    )


def test_training_learns_and_logs(validated):
    records = metrics(validated)
    assert [record["step"] for record in records] == sorted({*range(20, 210, 20), 70, 210})
    assert records[-1]["loss"] < records[0]["loss"] / 2
    assert records[-1]["lr"] == pytest.approx(0.1 * 16 / 512)
    assert all(record["step_seconds"] > 0 and record["data_wait_seconds"] > 0 for record in records)


def test_the_best_checkpoint_is_kept_and_scores_as_it_did_in_training(validated, capsys):
    summaries = {r["step"]: r["validation"]["generated"] for r in metrics(validated) if "validation" in r}
    scores = {step: summary["accuracy"] for step, summary in summaries.items()}
    floor = max(summary["accuracy"] - summary["std_accuracy"] for summary in summaries.values())
    best = max(step for step in scores if scores[step] >= floor)
    assert len(scores) == 3 and scores[best] > 0.8
    assert open_checkpoint(validated / "best").step == best
    assert saved_steps(validated) == sorted({best, 210})
    assert (
        run(
            "validation",
            ["--checkpoint_dir", str(validated / "best"), "--val_targets", "generated", "--json"],
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["generated"]["accuracy"] == pytest.approx(
        scores[best], abs=1e-9
    )


def test_visualdl_holds_the_curves_and_a_projection(validated):
    (file,) = (validated / "visualdl").iterdir()
    reader = LogReader(file_path=str(file))
    tags = {tag.removeprefix(f"{file}/").replace("%", "/"): kind for tag, kind in reader.tags().items()}
    curves = [
        "train/loss",
        "train/lr",
        "train/loss_scale",
        "speed/images_per_second",
        "speed/data_wait_seconds",
    ]
    assert all(tags[tag] == "scalar" for tag in [*curves, "generated/accuracy"])
    assert tags["step 210"] == "embeddings"
    losses = [point.value for point in reader.get_data("scalar", "train/loss")]
    assert losses == pytest.approx([record["loss"] for record in metrics(validated)])


def test_the_saved_settings_repeat_the_run(tmp_path):
    first = train(tmp_path / "first", dropout=0.2, seed=3, train_unit="epoch", train_num=0.1)
    arguments = ["--config_file", str(first / "settings.yaml"), "--output", str(tmp_path / "again")]
    assert run("train", arguments) == 0
    assert history(tmp_path / "again") == history(first)
    assert len(history(first)) == 9


def test_accumulating_two_batches_is_a_step_on_one_of_twice_the_size(tmp_path):
    common = {"backbone": "tests.training.tiny_nets:LinearNet", "sample_ratio": 1}
    whole = train(tmp_path / "whole", **common, batch_size=12)
    halves = train(tmp_path / "halves", **common, batch_size=6, accumulate_steps=2)
    np.testing.assert_allclose(history(halves), history(whole), rtol=1e-4)


def test_fine_tuning_keeps_shared_centres_and_a_frozen_backbone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(saving, "PART_BYTES", 200)
    old_people = "bcdfghjkmn"
    new_people = "abcefhiklnop"
    old = train(tmp_path / "old", **people(tmp_path / "old people", old_people))
    data = {**people(tmp_path / "new people", new_people), "pretrained": old}

    still = train(tmp_path / "still", **data, lr=0, train_num=1)
    fresh = train(tmp_path / "fresh", **data, lr=0, train_num=1, pretrained_centers=False)
    assert list(open_checkpoint(still).class_names()) == list(new_people)
    for new_id, name in enumerate(new_people):
        source, source_id = (old, old_people.index(name)) if name in old_people else (fresh, new_id)
        np.testing.assert_array_equal(
            weights(still)["centers"][new_id], weights(source)["centers"][source_id]
        )

    frozen = train(tmp_path / "frozen", **data, freeze_backbone=True, train_num=40)
    for name, tensor in open_checkpoint(old).backbone_weights().items():
        np.testing.assert_array_equal(weights(frozen)[name], tensor)
    assert not np.allclose(weights(frozen)["centers"], weights(still)["centers"])

    capsys.readouterr()
    train(tmp_path / "wider", 2, **data, embedding_size=16)
    train(old, 2, **people(tmp_path / "others", "abcdefghij"), resume=True)
    wider, others = capsys.readouterr().err.splitlines()
    assert "pretrained: embedding_size is 16, but checkpoint" in wider
    assert "data_dir holds other images or labels" in others


def test_a_missing_validation_set_is_refused_at_start_up(tmp_path, capsys):
    data = people(tmp_path / "people", "abcd")
    train(tmp_path / "run", 2, **data, do_validation_while_train=True, val_targets="cfp_fp")
    (line,) = capsys.readouterr().err.splitlines()
    assert "cfp_fp" in line and not (tmp_path / "run/metrics.jsonl").exists()


def test_the_quickstart_recipe_trains_on_a_folder_when_given_one(tmp_path):
    people(tmp_path / "people", "abcdefghijklmnop")
    extra = ["--train_num", "2", "--train_unit", "step", "--output", str(tmp_path / "run")]
    assert run("train", ["--config_file", "quickstart", "--data_dir", str(tmp_path / "people"), *extra]) == 0
    checkpoint = open_checkpoint(tmp_path / "run")
    assert (checkpoint.step, checkpoint.num_classes, checkpoint.preprocessing.mirror) == (2, 16, True)


@pytest.mark.system
@pytest.mark.parametrize(
    "recipe", sorted({path.stem for path in ROOT.glob("configs/*.yaml")} - {"finetune", "distill"})
)
def test_each_recipe_builds_and_steps_at_a_reduced_size(tmp_path, recipe):
    """The networks are tested with the backbones. The two recipes left out have tests of their own."""
    published = read_settings(["--config_file", recipe, "--data_dir", "unused"])
    reduced = {"use_synthetic_dataset": True, "train_unit": "step", "train_num": 2, "warmup_num": 0}
    arguments = flags(
        tmp_path,
        config_file=recipe,
        **reduced,
        sample_ratio=max(published.sample_ratio, 0.1),
        lr=published.lr,
    )
    assert run("train", arguments) == 0
    records = metrics(tmp_path)
    assert records and all(np.isfinite(record["loss"]) and not record["skipped_steps"] for record in records)
    assert open_checkpoint(tmp_path).preprocessing.mirror == published.random_mirror


@pytest.mark.system
def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLSC_CACHE_DIR", "cache")
    monkeypatch.setattr(index_cache, "MIN_CACHED_BYTES", 0)
    Image.new("RGB", (4, 4)).save("face.png")
    (tmp_path / "label.txt").write_text("".join(f"face.png\t{label}\n" for label in range(53)))
    train(tmp_path / "run", dry_run=True, data_dir=".", accumulate_steps=2)
    printed = capsys.readouterr().out
    for fact in (
        "53 images of 53 classes",
        "12 steps of 24 images",
        "not fused: accumulate_steps",
        "GiB free",
    ):
        assert fact in printed
    assert "native softmax" in printed and "968 parameters" in printed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["face.png", "label.txt"]
    train(tmp_path / "run", 2, dry_run=True, num_classes=2 * 10**9, embedding_size=512)
    assert "classes need about" in capsys.readouterr().err


def test_the_log_keeps_what_was_printed_and_the_passes_reports(tmp_path, capsys):
    train(tmp_path, train_num=2, grad_norm_clip=5, loss="tests.head.own_parts:by_norm")
    printed = capsys.readouterr().out
    log = (tmp_path / "train.log").read_text()
    assert "head: native sampler" in printed and "_pass" not in printed
    assert all(line in log for line in printed.splitlines())
    assert "lazy_momentum_pass" in log and "warning: grad_norm_clip counts" in log
    train(tmp_path, train_num=3, resume=True, verbose=True)
    assert "lazy_momentum_pass" in capsys.readouterr().out
    assert (tmp_path / "train.log").read_text().startswith(log)


@pytest.mark.system
def test_steps_and_validation_batches_do_not_print_their_programs(tmp_path, printed_programs):
    def printings(name, **settings):
        printed_programs.clear()
        train(tmp_path / name, do_validation_while_train=True, **settings)
        return len(printed_programs)

    printings("first", train_num=1)
    assert printings("long", train_num=12, batch_size=4) == printings("short", train_num=2, batch_size=100)
