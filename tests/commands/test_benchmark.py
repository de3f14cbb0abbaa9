import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from plsc.commands import run
from plsc.timing.processes import Failed, Outcome, in_own_process
from plsc.timing.report import Result, median_of
from tests.launching import is_alive, running
from tests.training.runs import wait_until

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


@pytest.mark.system
def test_a_recipe_that_is_edited_meanwhile_is_timed_as_it_was(in_tmp_path, monkeypatch):
    recipe = Path("mine.yaml")
    recipe.write_text("extends: quickstart\nbatch_size: 4")

    def after_an_edit(*arguments):
        recipe.write_text("extends: quickstart\nbatch_size: 8")
        return in_own_process(*arguments)

    monkeypatch.setattr("plsc.commands.benchmark.in_own_process", after_an_edit)
    flags = ["--recipes=mine.yaml", "--num_classes=500", "--seconds=0.05", "--rounds=2", "--output=."]
    assert run("benchmark", flags) == 0
    ((result,),) = json.loads(Path("results.json").read_text()).values()
    assert result["images"] == 4


def test_rounds_of_different_networks_give_no_figure():
    rounds = [Result("mine", seconds=1, settings={"backbone": name}) for name in ("SmallNet", "OnnxNet")]
    assert median_of(rounds).seconds is None


def test_commands_that_share_a_folder_keep_all_rows(tmp_path, monkeypatch):
    timed = Outcome(Result("quickstart", seconds=0.5), 0)
    monkeypatch.setattr("plsc.commands.benchmark.in_own_process", lambda *_: timed)
    arguments = [*SMALL, "--recipes", ",".join(["quickstart"] * 8), "--output", str(tmp_path)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(partial(run, "benchmark"), [arguments] * 3)) == [0, 0, 0]
    (table,) = json.loads((tmp_path / "results.json").read_text()).values()
    assert len(table) == 24


def test_a_file_that_is_spoilt_meanwhile_is_kept_and_the_row_is_printed(tmp_path, monkeypatch, capsys):
    def after_an_edit(*_):
        (tmp_path / "results.json").write_text("// mine")
        return Outcome(Result("quickstart", seconds=0.5, images=4), 0)

    monkeypatch.setattr("plsc.commands.benchmark.in_own_process", after_an_edit)
    assert run("benchmark", [*SMALL, "--output", str(tmp_path)]) == 2
    assert "| quickstart | 8 |" in capsys.readouterr().out
    assert (tmp_path / "results.json").read_text() == "// mine"


@pytest.mark.system
@pytest.mark.parametrize(
    ("call", "ranks", "cause"),
    [
        (partial(os._exit, 7), 1, "exited with status 7"),
        (partial(sys.exit, 0), 1, "exited with status 0"),
        (partial(exec, "import os; 1 / (int(os.environ['PADDLE_TRAINER_ID']) - 1)"), 2, "^ZeroDivisionError"),
    ],
)
def test_a_failure_is_named_by_its_cause(call, ranks, cause):
    with pytest.raises(Failed, match=cause):
        in_own_process(call, ranks)


@pytest.mark.system
def test_a_backbone_that_fails_on_the_second_rank_alone_is_named(in_tmp_path, capsys):
    Path("uneven.py").write_text(
        "import plsc.launcher, plsc.timing.recipes\n"
        "def net(embedding_size, image_size):\n"
        "    assert plsc.launcher.rank() == 0, 'not on this rank'\n"
        "    return plsc.timing.recipes.OneProduct(embedding_size, image_size)\n"
    )
    Path("mine.yaml").write_text("extends: quickstart\nbackbone: uneven:net")
    assert run("benchmark", [*SMALL, "--recipes=mine.yaml", "--ranks=2", "--device=cpu"]) == 1
    assert "not on this rank" in capsys.readouterr().out


@pytest.mark.system
@pytest.mark.parametrize("ranks", [1, 2])
def test_no_rank_outlives_a_killed_caller(ranks, tmp_path):
    work = f"import os, time; open(f'{tmp_path}/{{os.getpid()}}.pid', 'w'); time.sleep(100)"
    script = (
        "from functools import partial; from plsc.timing.processes import in_own_process; "
        f"in_own_process(partial(exec, {work!r}), {ranks})"
    )
    with running([sys.executable, "-c", script], tmp_path / "log") as caller:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == ranks)
        caller.family = caller.children(recursive=True)
        assert len(caller.family) >= ranks
        caller.kill()
        wait_until(lambda: not any(map(is_alive, caller.family)), 30)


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
