"""The command for a machine with a GPU, at tiny sizes on the emulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import results
from plsc.kernels import build

pytestmark = pytest.mark.peers

COMMAND = [sys.executable, Path(__file__).parents[2] / "benchmarks/cuda/run.py", "--emulate"]


def run(folder, *flags):
    """The exit status, and the cells of all tables by their row's label."""
    (folder / "paddle.py").write_text("raise ImportError('such a machine has no Paddle')\n")
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(
        [*COMMAND, "--logs", folder, *flags], env=environment, capture_output=True, text=True
    )
    print(done.stdout, done.stderr)
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    return done.returncode, {label: cells for label, *cells in rows}


def test_it_checks_every_family_and_times_every_contender(tmp_path):
    status, rows = run(tmp_path)
    assert status == 0
    for name in (*build.families("gpu"), "networks"):
        assert rows[name][0] == "pass"
        assert int(rows[name][1]) > 0
    figures = results.read(tmp_path / "results.csv")
    assert {each.table for each in figures} == {"gpu steps", "gpu backbones", "gpu head"}
    for case in {each.case for each in figures}:
        timed = {each.contender for each in figures if each.case == case and each.ms > 0}
        assert timed == {"Our kernels", "Tuned PyTorch", "Plain PyTorch"}
        assert case in rows


def test_without_time_it_fails_the_checks_and_names_the_missing_figures(tmp_path, capsys):
    status, rows = run(tmp_path, "--minutes", "0")
    assert status == 1
    assert rows["head"][0] == "FAIL: out of time"
    assert "a tiny IResNet, batch 2, Our kernels: left out" in capsys.readouterr().out
