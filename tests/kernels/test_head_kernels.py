"""The CPU kernels alone, under AddressSanitizer, on odd sizes and each vector width."""

import os
import platform
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from passes.optimizers import adamw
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
SOURCE = Path(__file__).with_name("head_driver.cc")


@pytest.fixture(scope="module", params=TARGETS)
def driver(request, tmp_path_factory):
    built = tmp_path_factory.mktemp("driver") / "driver"
    flags = ["-std=c++17", "-O1", request.param, "-fopenmp", "-fsanitize=address", f"-I{build.KERNELS}"]
    subprocess.run(["c++", *flags, SOURCE, "-o", built], check=True)
    return built


def runs(driver, paired):
    output = driver.with_name("output")
    for *sizes, threads in SIZES:
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "ASAN_OPTIONS": "detect_leaks=0"}
        subprocess.run([driver, output, *map(str, sizes), str(int(paired))], check=True, env=environment)
        batch, dim, classes, _, sub_centers, _ = sizes
        width = sub_centers * dim
        lengths = [batch * dim, batch, classes * width, batch, batch * dim, classes * width]
        x, labels, centers, losses, by_x, velocity, rest = np.split(np.fromfile(output), np.cumsum(lengths))
        rest, *adam = np.split(rest, np.cumsum([-2 * centers.size - 13, centers.size, 13]))
        index, by_rows = np.split(rest, [len(rest) // (1 + width)])
        x, by_x, index = x.reshape(batch, dim), by_x.reshape(batch, dim), index.astype(int)
        yield x, labels, centers.reshape(classes, -1, dim), index, losses, by_x, velocity, by_rows, adam


def test_kernels_equal_float64_and_touch_nothing_else(driver):
    for x, labels, centers, index, losses, by_x, velocity, by_rows, adam in runs(driver, paired=False):
        (before, slot, after), classes, width = adam, len(centers), centers[0].size
        loss, true_by_x, by_centers = reference.Head(1, 0, 0.3, 16)(x, labels, centers, index)
        assert losses.mean() == pytest.approx(loss, rel=1e-5)
        by_x -= x * (by_x * x).sum(1, keepdims=True)  # the program normalises the features
        for actual, expected in ((by_x, true_by_x), (velocity, by_centers), (by_rows, by_centers[index])):
            np.testing.assert_allclose(actual.ravel(), expected.ravel(), atol=2e-5 * abs(expected).max())

        before, first, after = (each.reshape(classes, width)[index] for each in (before, velocity, after))
        weights, *moments = adamw.AdamW.caught_up([before, first, first**2], slot)
        gradient = by_rows.reshape(-1, width)
        first, second = 0.9 * moments[0] + 0.1 * gradient, 0.999 * moments[1] + 0.001 * gradient**2
        expected = weights * 0.999 - 0.01 * (first / 0.5) / (np.sqrt(second / 0.5) + 1e-3)
        np.testing.assert_allclose(after, expected, atol=2e-6 * abs(expected).max())


def test_bfloat16_products_round_their_factors_and_nothing_else(driver):
    def rounded(values):
        return values.astype("float32").astype(ml_dtypes.bfloat16).astype(float)

    for x, labels, centers, index, losses, by_x, _, by_rows, _ in runs(driver, paired=True):
        norms = np.linalg.norm(centers[index], axis=2, keepdims=True)
        units, is_target = centers[index] / norms, labels[:, None] == index
        exact = np.einsum("bd,ckd->bck", x, units)
        rough = np.einsum("bd,ckd->bck", rounded(x), rounded(centers[index]) / norms)
        logits = 16 * np.where(is_target, exact.max(2) - 0.3, rough.max(2))
        shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        np.testing.assert_allclose(losses, -np.log(shares[is_target]), rtol=1e-5, atol=1e-6)

        slopes = 16 * (shares - is_target)[..., None] / len(x) * (rough == rough.max(2, keepdims=True))
        pulls = np.einsum("bck,bd->ckd", slopes, rounded(x))
        true_by_rows = (pulls - units * (pulls * units).sum(2, keepdims=True)) / norms
        for actual, expected in ((by_x, np.einsum("bck,ckd->bd", slopes, units)), (by_rows, true_by_rows)):
            np.testing.assert_allclose(actual.ravel(), expected.ravel(), atol=2**-7 * abs(expected).max())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction is x86's")
def test_a_processor_with_bfloat16_products_gets_their_instruction():
    flags = ["-std=c++17", "-O1", "-march=cooperlake", f"-I{build.KERNELS}", "-S", "-o-"]
    assert b"vdpbf16ps" in subprocess.check_output(["c++", *flags, SOURCE])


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
