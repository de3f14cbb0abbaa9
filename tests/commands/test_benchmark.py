import json
from pathlib import Path

import pytest

from plsc.commands import run
from plsc.timing.processes import Failed, Outcome
from plsc.timing.report import Result

SMALL = ["--num_classes=500", "--batch_size=4", "--seconds=0.05", "--rounds=1"]


def fail(*_):
    raise Failed("out of memory")


@pytest.mark.system
def test_it_times_the_first_recipe_on_a_cpu_and_keeps_earlier_results(tmp_path, capsys):
    earlier = {"case": {"contender": "plsc"}, "seconds": 1, "peak_bytes": 1, "note": ""}
    (tmp_path / "results.json").write_text(json.dumps({"Head": [earlier]}))
    assert run("benchmark", [*SMALL, "--device=cpu", "--ranks=2", "--output", str(tmp_path)]) == 0
    kept, (result,) = json.loads((tmp_path / "results.json").read_text()).values()
    assert kept == [earlier]
    assert result["images"] == 8
    assert f"| quickstart | {8 / result['seconds']:,.0f} |" in capsys.readouterr().out


def test_a_later_run_of_a_recipe_replaces_no_result(tmp_path, monkeypatch):
    arguments = [*SMALL, "--output", str(tmp_path)]
    timed = Outcome(Result("quickstart", seconds=0.5), 0)
    monkeypatch.setattr("plsc.commands.benchmark.in_own_process", lambda *_: timed)
    assert run("benchmark", arguments) == 0
    monkeypatch.setattr("plsc.commands.benchmark.in_own_process", fail)
    assert run("benchmark", arguments) == 1
    (table,) = json.loads((tmp_path / "results.json").read_text()).values()
    assert [each["seconds"] for each in table] == [0.5, None]


def test_an_interruption_keeps_the_recipes_that_were_timed(tmp_path, monkeypatch):
    outcomes = [Outcome(Result("quickstart", seconds=0.5), 0)]

    def until_interrupted(*_):
        if not outcomes:
            raise KeyboardInterrupt
        return outcomes.pop()

    monkeypatch.setattr("plsc.commands.benchmark.in_own_process", until_interrupted)
    assert run("benchmark", [*SMALL, "--recipes=quickstart,glyphs", "--output", str(tmp_path)]) == 130
    ((result,),) = json.loads((tmp_path / "results.json").read_text()).values()
    assert result["seconds"] == 0.5


@pytest.mark.parametrize(
    ("flags", "needed"), [([], "give --num_classes"), (["--num_classes=50"], "give --batch_size")]
)
def test_sizes_that_the_data_decides_are_asked_for(flags, needed, in_tmp_path, capsys):
    Path("mine.yaml").write_text("extends: finetune\ndata_dir: people\nholdout_share: 0.2\nnum_classes:")
    assert run("benchmark", ["--recipes=mine.yaml", *flags]) == 2
    assert needed in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--recipes=quikstart", "quikstart"),
        ("--sample_ratio=2", "sample_ratio"),
        ("--ranks=0", "--ranks"),
        ("--recipes=words", "give --num_classes"),
        ("--recipes=", "empty name"),
    ],
)
def test_a_mistake_is_named_before_anything_is_timed(flag, named, tmp_path, capsys):
    assert run("benchmark", [flag, "--output", str(tmp_path)]) == 2
    printed = capsys.readouterr()
    assert named in printed.err
    assert not printed.out
