"""The statistics of benchmarks/accuracy_costs.py."""

import runpy

import numpy as np
import pytest

from tests.launching import ROOT


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return runpy.run_path(str(ROOT / "benchmarks/accuracy_costs.py"))


def test_the_interval_is_students(study):
    reach = 2.776445 * np.sqrt(2.5 / 5)  # four degrees of freedom
    assert study["interval"](np.arange(1.0, 6)) == pytest.approx((3 - reach, 3 + reach), abs=5e-3)


def test_the_equal_error_rate_is_the_best_thresholds(study):
    random = np.random.default_rng(0)
    same = random.random(400) < 0.3
    scores = (random.standard_normal(400) + same).round(1)  # with ties
    best = min(max(np.mean(scores[same] < at), np.mean(scores[~same] >= at)) for at in scores)
    assert study["equal_error_rate"](scores, same) == pytest.approx(best)
