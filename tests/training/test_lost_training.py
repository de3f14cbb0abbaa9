"""A run that cannot go on saves first, and a resume knows its data by content."""

import json
from pathlib import Path

import pytest

from plsc.training import validator
from plsc.training.reporting import metrics
from tests.data.samples import write_tree
from tests.launching import launch
from tests.training.runs import assert_same_weights, flags, history, saved_steps, train

pytestmark = pytest.mark.system

PEOPLE = {"num_classes": None, "sample_ratio": 0.5, "batch_size": 2, "max_broken_share": 0, "train_num": 20}


@pytest.fixture
def people(tmp_path):
    return write_tree(tmp_path / "people", 10, 4)


def test_a_broken_image_that_ends_the_run(people, tmp_path, capsys):
    whole = train(tmp_path / "whole", data_dir=people, **PEOPLE)
    (people / "person03/01.png").write_bytes(b"")
    (step,) = saved_steps(train(tmp_path / "cut", 2, data_dir=people, **PEOPLE))
    assert "max_broken_share" in capsys.readouterr().err
    assert 0 < step < 20 and history(tmp_path / "cut") == history(whole)[:step]
    assert_same_weights(
        tmp_path / "cut",
        train(tmp_path / "short", data_dir=write_tree(people, 10, 4), **{**PEOPLE, "train_num": step}),
    )


def test_one_rank_without_data_has_all_save(people, tmp_path):
    (people / "person03/01.png").write_bytes(b"")
    settings = {
        **PEOPLE,
        "data_dir": people,
        "backbone": "tests.training.tiny_nets:LinearNet",
        "batch_size": 1,
    }
    runs = [
        [{}, flags(tmp_path / f"run{parts}", **settings, accumulate_steps=parts), 2] for parts in (1, 2, 3)
    ]
    launch(2, Path(__file__).with_name("train_in_turn.py"), json.dumps(runs), log_dir=tmp_path / "logs")
    (batches,) = saved_steps(tmp_path / "run1")
    for parts in (1, 2, 3):
        assert (
            saved_steps(tmp_path / f"run{parts}")
            == [batches // parts]
            == [len(history(tmp_path / f"run{parts}"))]
        )


def test_a_log_that_cannot_be_written(tmp_path, monkeypatch):
    def full(_, record):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(metrics.MetricsFile, "append", full)
    assert saved_steps(train(tmp_path, 2, log_interval_step=5)) == [5]


def test_a_validation_that_crashes_costs_no_training(tmp_path, monkeypatch, capsys):
    plain = validator.ScopeEmbedder.__call__
    monkeypatch.setattr(
        validator.ScopeEmbedder, "__call__", lambda self, x: plain(self, x) if len(x) == 2 else 1 / 0
    )
    assert saved_steps(train(tmp_path, do_validation_while_train=True, validation_interval_step=5)) == [12]
    assert "was not validated" in capsys.readouterr().err


def test_a_resume_notices_exchanged_labels(people, tmp_path, capsys):
    train(tmp_path / "run", data_dir=people, **{**PEOPLE, "train_num": 1})
    for old, new in (("person04", "spare"), ("person09", "person04"), ("spare", "person09")):
        (people / old).rename(people / new)
    train(tmp_path / "run", 2, data_dir=people, resume=True, **PEOPLE)
    assert "other images or labels" in capsys.readouterr().err
