import time

from plsc.training.reporting import console
from tests.people import command, write_people
from tests.training.runs import train


def test_only_slow_work_says_that_it_is_under_way(monkeypatch, capsys):
    monkeypatch.setattr(console, "_SLOW_SECONDS", 0.2)
    shown = console.Console(shown=True)
    with shown.if_slow("a quick task", "no reason"):
        pass
    with shown.if_slow("the first step", "it is slow"):
        time.sleep(1)
        assert capsys.readouterr().out == "the first step is under way; it is slow\n"
    assert capsys.readouterr().out.startswith("the first step took ")


def test_a_run_times_its_first_step_only(monkeypatch, tmp_path):
    monkeypatch.setattr(console, "_SLOW_SECONDS", 0)
    log = (train(tmp_path / "run", train_num=3) / "train.log").read_text()
    assert log.count("the first step took") == 1


def test_a_run_on_own_data_says_what_it_trains_and_validates_on(in_tmp_path, capsys):
    write_people("people", range(10), range(10), side=32)
    short = "train --config_file quickstart --data_dir people --train_num 1 --warmup_num 0 --num_workers 0"
    command(f"{short} --output alone")
    printed = capsys.readouterr().out
    assert printed.count("there is no validation set") == 1 and "lfw" not in printed
    command(f"{short} --output held --holdout_share 0.2")
    printed = capsys.readouterr().out
    assert (
        "people: 80 images of 8 classes\nheld out for validation: another 20 images of 2 classes" in printed
    )
    assert "validation set" not in printed
