"""The CUDA kernels' own source, run on the CPU by tests/gpu/emulator."""

import subprocess
import sys

import pytest

from tests.launching import ROOT, environment

pytestmark = pytest.mark.peers


def stand_alone(script, *flags, **variables):
    command = [sys.executable, ROOT / "benchmarks/cuda" / script, "--emulate", *flags]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_stand_alone_check_passes_in_either_order_of_threads():
    forwards = stand_alone("check.py")
    assert forwards.count("pass  ") == 13 and forwards.endswith("PASS\n")
    assert stand_alone("check.py", PLSC_EMULATOR_REVERSED="1") == forwards


def test_the_stand_alone_benchmark_times_every_contender():
    sizes = ["--num_classes", "300", "--embedding_size", "16", "--batch_size", "8", "--steps", "1"]
    launches, *rows = [
        line.split(" | ") for line in stand_alone("benchmark.py", *sizes).splitlines() if "| 300 " in line
    ]
    assert launches[1].startswith("launches a step: 16")
    names = ["CUDA kernels", "PyTorch, sampled rows", "PyTorch, dense", "only the matrix products"]
    assert [row[1] for row in rows] == names
    assert all(float(row[2]) > 0 for row in rows)
