import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from plsc.commands import run
from plsc.device.cpu import Cpu
from plsc.timing import cases


@pytest.mark.parametrize(
    ("suite", "count", "row"),
    [
        ("clipping", 3, "backbone_grad_clip: 5"),
        pytest.param("head", 8 + Cpu().has_bfloat16_products, "PyTorch, dense", marks=pytest.mark.peers),
    ],
)
def test_the_benchmark_times_each_contender_and_draws_them(suite, count, row, tmp_path, capsys):
    sizes = ["--num_classes", "500", "--embedding_size", "16", "--batch_size", "8", "--seconds", "0.01"]
    assert run("benchmark", ["--suites", suite, *sizes, "--rounds", "1", "--output", str(tmp_path)]) == 0
    (results,) = json.loads((tmp_path / "results.json").read_text()).values()
    timed = [result for result in results if result["seconds"] and result["peak_bytes"]]
    assert len(timed) == count
    assert f"| {row} |" in capsys.readouterr().out
    assert Image.open(tmp_path / "plot.png").width > 1000


def test_the_example_as_written_is_a_baseline_and_so_keeps_freed_memory():
    (table,) = cases.recommendation(cases.Case("plsc", "plsc"), []).values()
    assert {case.name: case.is_baseline for case in table} == {"after the passes": False, "as written": True}


def test_an_unknown_suite_is_named(capsys):
    assert run("benchmark", ["--suites", "heads"]) == 2
    assert "no suite 'heads'" in capsys.readouterr().err


@pytest.mark.parametrize(("given", "passed_on"), [(None, "None"), ("1", "1"), ("3", "3")])
def test_contenders_get_the_users_thread_count_and_not_paddles(given, passed_on):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {"OMP_NUM_THREADS": given} if given else {}
    script = "import paddle, plsc.launcher; print(plsc.launcher.child_environment().get('OMP_NUM_THREADS'))"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == [
        passed_on
    ]
