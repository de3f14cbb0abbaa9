import json

import pytest

from plsc.commands import run

SMALL = ["--num_classes=500", "--batch_size=4", "--seconds=0.05", "--rounds=1"]


@pytest.mark.system
def test_it_times_the_first_recipe_on_a_cpu_and_keeps_earlier_results(tmp_path, capsys):
    earlier = {"case": {"contender": "plsc"}, "seconds": 1, "peak_bytes": 1, "note": ""}
    (tmp_path / "results.json").write_text(json.dumps({"Head": [earlier]}))
    assert run("benchmark", [*SMALL, "--device=cpu", "--ranks=2", "--output", str(tmp_path)]) == 0
    kept, (result,) = json.loads((tmp_path / "results.json").read_text()).values()
    assert kept == [earlier]
    assert result["images"] == 8
    assert f"| quickstart | {8 / result['seconds']:,.0f} |" in capsys.readouterr().out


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
