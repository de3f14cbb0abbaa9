"""The CPU kernels alone, under AddressSanitizer, on odd sizes and each vector width."""

import os
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

from passes import adam_law
from plsc import reference
from plsc.kernels import build
from tests.launching import launch

# batch, dim, classes, quota, sub-centres, cache bytes, threads
SIZES = [
    (1, 2, 1, 1, 1, 0, 2),
    (67, 33, 500, 311, 1, 1 << 20, 3),
    (130, 530, 300, 300, 1, 100_000, 2),
    (5, 17, 90, 40, 7, 0, 1),
    (3, 8, 4, 2, 101, 1 << 20, 2),
]
TARGETS = ["-march=native"] + ["-march=x86-64-v3", "-march=x86-64"] * (platform.machine() == "x86_64")


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_equal_float64_and_touch_nothing_else(target, tmp_path):
    driver, output = tmp_path / "driver", tmp_path / "output"
    source = Path(__file__).with_name("head_driver.cc")
    flags = ["-std=c++17", "-O1", target, "-fopenmp", "-fsanitize=address", f"-I{build.KERNELS}"]
    subprocess.run(["c++", *flags, source, "-o", driver], check=True)
    for *sizes, threads in SIZES:
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "ASAN_OPTIONS": "detect_leaks=0"}
        subprocess.run([driver, output, *map(str, sizes)], check=True, env=environment)
        batch, dim, classes, _, sub_centers, _ = sizes
        width = sub_centers * dim
        lengths = [batch * dim, batch, classes * width, batch, batch * dim, classes * width]
        x, labels, centers, losses, by_x, velocity, rest = np.split(np.fromfile(output), np.cumsum(lengths))
        rest, before, slot, after = np.split(rest, np.cumsum([-2 * centers.size - 13, centers.size, 13]))
        index, by_rows = np.split(rest, [len(rest) // (1 + width)])
        x, by_x, index = x.reshape(batch, dim), by_x.reshape(batch, dim), index.astype(int)
        loss, true_by_x, by_centers = reference.Head(1, 0, 0.3, 16)(
            x, labels, centers.reshape(classes, -1, dim), index
        )
        assert losses.mean() == pytest.approx(loss, rel=1e-5)
        by_x -= x * (by_x * x).sum(1, keepdims=True)  # the program normalises the features
        for actual, expected in ((by_x, true_by_x), (velocity, by_centers), (by_rows, by_centers[index])):
            np.testing.assert_allclose(actual.ravel(), expected.ravel(), atol=2e-5 * abs(expected).max())

        before, first, after = (each.reshape(classes, width)[index] for each in (before, velocity, after))
        weights, *moments = adam_law.in_numpy([before, first, first**2], slot)
        gradient = by_rows.reshape(-1, width)
        first, second = 0.9 * moments[0] + 0.1 * gradient, 0.999 * moments[1] + 0.001 * gradient**2
        expected = weights * 0.999 - 0.01 * (first / 0.5) / (np.sqrt(second / 0.5) + 1e-3)
        np.testing.assert_allclose(after, expected, atol=2e-6 * abs(expected).max())


def test_ranks_that_start_together_build_once(tmp_path, monkeypatch):
    (tmp_path / "nothing.cc").write_text("int nothing;\n")
    compiler, script = tmp_path / "compiler", tmp_path / "load.py"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *" -c "*) echo >> {tmp_path}/builds; sleep 1;; esac\nexec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    script.write_text(
        "import pathlib, plsc\nplsc.init()\nfrom plsc.kernels import build\n"
        "build.load([pathlib.Path(__file__).with_name('nothing.cc')])\n"
    )
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("PLSC_CACHE_DIR", str(tmp_path / "cache"))
    launch(2, script, log_dir=tmp_path)
    assert (tmp_path / "builds").read_text() == "\n"
    (tmp_path / "nothing.cc").write_text("int something;\n")
    build.load([tmp_path / "nothing.cc"])
    assert len(list((tmp_path / "cache").glob("*.so"))) == 2
