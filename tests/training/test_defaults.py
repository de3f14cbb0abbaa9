"""What a run chooses when the user does not: its holdout, its length, its centres and its best checkpoint."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from plsc.checkpoint import open_checkpoint
from plsc.checkpoint.folder import best
from plsc.commands.train import read_layers
from plsc.data import holdout, open_dataset
from plsc.evaluation.protocol import Result
from plsc.training.reporting.console import Console
from plsc.training.resolving import resolve
from plsc.training.starting_point import checkpoint_to_resume
from tests.data.samples import contents
from tests.people import command, table, write_people
from tests.training.runs import metrics

pytestmark = pytest.mark.usefixtures("in_tmp_path")

NET = "--backbone tests.training.tiny_nets:TinyNet"
TINY = f"{NET} --image_size 4 --embedding_size 8 --batch_size 8 --num_workers 0 --fp16 False --kernels graph"


def resolved(flags):
    layers = read_layers(flags.split())
    console = Console(shown=True)
    return resolve(layers, checkpoint_to_resume(layers.settings, console, lambda: None), console)


def held_out(run):
    return set(Path(run, "held_out.txt").read_text(encoding="utf-8").splitlines())


def chosen(folder, share=0.2):
    dataset = open_dataset(folder)
    ids = holdout.choose(dataset, share, *np.array([[True], [False]]).repeat(dataset.num_classes, 1))
    return dataset, holdout.hold_out(dataset, ids)


def test_a_class_stays_held_out_as_the_set_grows():
    names = []
    for people in (range(100), range(100, 150)):
        whole, rest = chosen(write_people("people", people, range(2)))
        trained = contents(rest)
        held = contents(rest.held_out)
        names.append({name for name, _ in held})
        assert sorted(trained + held) == sorted(contents(whole)) and not names[-1] & {
            name for name, _ in trained
        }
    assert names[0] < names[1]


def test_the_share_is_of_the_images():
    write_people("people", range(100), [0])
    whole, rest = chosen(write_people("people", range(100, 125), range(6)))
    assert 0.75 <= len(rest) / len(whole) < 0.9


def test_a_later_tuning_scores_nobody_whom_an_earlier_one_trained_on(capsys):
    trained = set()
    start = ""
    for number, people in enumerate((range(20), range(20, 30), range(30, 40))):
        # The second run sees only the new people, and the third sees everybody again.
        folder = write_people(
            "new" if number == 1 else "people", range(40) if number == 2 else people, range(3)
        )
        command(
            f"train {TINY} --data_dir {folder} --holdout_share 0.2 --train_num 1 --output {number} {start}"
        )
        assert len(held_out(str(number))) >= 2 and not held_out(str(number)) & trained
        trained |= {path.name for path in Path(folder).iterdir()} - held_out(str(number))
        start = f"--pretrained {number}"
    command("validation --checkpoint_dir 2 --data_dir people --mislabelled_report out.csv --max_angle 1")
    suspects = {row["class"] for row in table("out.csv")}
    assert suspects and not suspects & held_out("2")
    assert f"Another {3 * len(held_out('2'))} images were not checked" in capsys.readouterr().out


def test_centres_and_holdouts_go_by_the_images_and_not_by_the_numbers():
    write_people("theirs", range(8), range(3), "{person}/{shot}.png")
    command(f"train {TINY} --data_dir theirs --train_num 1 --output base")
    for label in range(8):
        write_people(f"others/{label}", [100 + label], range(3), "{shot}.png")
    shutil.copytree("others", "mixed")
    shutil.copytree("theirs/5", "mixed/5", dirs_exist_ok=True)
    shutil.copytree("theirs/6", "others_and_renamed/ann")
    for folder in Path("others").iterdir():
        shutil.copytree(folder, f"others_and_renamed/new{folder.name}")

    def kept(flags):
        return np.flatnonzero(
            resolved(f"{TINY} --pretrained base {flags}").data.inherited_centers >= 0
        ).tolist()

    assert (kept("--data_dir others"), kept("--data_dir mixed")) == ([], [5])
    assert kept("--data_dir theirs") == kept("--data_dir others --pretrained_centers True") == list(range(8))
    assert resolved(f"{TINY} --pretrained base --data_dir others --holdout_share 0.3").dataset.held_out
    assert not resolved(f"{TINY} --pretrained base --data_dir theirs --holdout_share 0.3").dataset.held_out
    held = resolved(
        f"{TINY} --pretrained base --data_dir others_and_renamed --holdout_share 0.99 --batch_size 2"
    ).dataset.held_out
    assert "ann" not in {name for name, _ in contents(held)}


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (10, (1, 200, 20, 111)),
        (8192, (1, 76_800, 1000, 42_666)),
        (20_000, (0.4096, 180_000, 1000, 100_000)),
        (10**6, (0.1, 180_000, 1000, 100_000)),
    ],
)
def test_a_bare_run_follows_its_data(classes, expected):
    found = resolved(f"--use_synthetic_dataset True --num_classes {classes}").settings
    assert (
        found.sample_ratio,
        found.train_num.count,
        found.warmup_num.count,
        found.decay_boundaries[0].count,
    ) == expected


def test_a_run_of_an_earlier_release_resumes_under_its_own_defaults():
    shutil.copytree(Path(__file__).parent.parent / "checkpoint/format-2", "run")
    saved = open_checkpoint("run").settings
    found = resolved(
        f"{NET} --use_synthetic_dataset True --num_classes 13 --sub_centers 2 --resume True --output run"
    )
    assert found.settings.sample_ratio == saved["sample_ratio"] < 1
    assert found.settings.train_num.count == float(saved["train_num"].split()[0])


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.8, 0.9, 0.89, 0.885], 3),
        ([0.8, 0.9, 0.89, 0.85], 2),
        ([0.8, 0.815, 0.795, 0.5], 1),
        ([0.8, 0.79, 0.7, 0.799], 0),
    ],
)
def test_best_is_the_last_that_cannot_be_told_from_the_highest_and_never_below_the_start(
    scores, expected, monkeypatch
):
    write_people("people", range(4), range(2))
    command(f"train {TINY} --data_dir people --train_num 1 --output base")
    given = iter(scores)
    monkeypatch.setattr(
        "plsc.evaluation.PairTarget.evaluate",
        lambda *_: Result({"accuracy": next(given), "std_accuracy": 0.02}),
    )
    flags = "--val_targets generated --validation_interval_step 1 --max_num_last_checkpoint 1"
    command(f"train {TINY} --data_dir people --pretrained base --train_num 3 {flags} --output tuned")
    assert open_checkpoint("tuned/best").step == expected == open_checkpoint(best(Path("tuned"))[0]).step
    assert metrics(Path("tuned"))[0]["step"] == 0


def test_the_resize_filter_goes_with_the_model():
    write_people("people", range(4), range(2), side=12)
    command(f"train {TINY} --data_dir people --train_num 1 --resize_filter bilinear --output base")
    assert resolved(f"{TINY} --data_dir people --pretrained base").settings.resize_filter == "bilinear"
    command("export --checkpoint_dir base --output_dir model")
    assert (
        json.loads(Path("model/TinyNet.json").read_text())["plsc"]["preprocessing"]["resize_filter"]
        == "bilinear"
    )
