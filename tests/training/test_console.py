import time

from plsc.training.reporting import console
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
    shown.close()


def test_a_run_times_its_first_step_only(monkeypatch, tmp_path):
    monkeypatch.setattr(console, "_SLOW_SECONDS", 0)
    log = (train(tmp_path / "run", train_num=3) / "train.log").read_text()
    assert log.count("the first step took") == 1
