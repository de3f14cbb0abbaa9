"""The C++ loops alone, under AddressSanitizer, at each vector width and on one to three threads."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

DRIVER = Path(__file__).with_name("backbone_driver.cc")
HEADERS = Path(__file__).parents[2] / "plsc/kernels"

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instruction sets")


# Masked vector loads are invisible to the sanitizer; the build without AVX does the same ones lane by lane.
@pytest.mark.parametrize(
    "target",
    [[], pytest.param(["-mno-avx512f"], marks=x86_only), pytest.param(["-mno-avx"], marks=x86_only)],
    ids=["this processor", "without AVX-512", "without AVX"],
)
def test_kernels_match_plain_loops(target, tmp_path):
    flags = [
        "-std=c++17",
        "-O1",
        "-march=native",
        *target,
        "-fopenmp",
        "-Wall",
        "-Werror",
        "-fsanitize=address",
    ]
    subprocess.run(["c++", *flags, f"-I{HEADERS}", DRIVER, "-o", tmp_path / "driver"], check=True)
    environment = {**os.environ, "OMP_WAIT_POLICY": "passive"}
    done = subprocess.run([tmp_path / "driver"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("right with 4 lanes" if "-mno-avx" in target else "right with")
