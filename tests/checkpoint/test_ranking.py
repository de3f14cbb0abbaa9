"""Scores without a standard error, as IJB's, choose the best checkpoint too."""

import numpy as np
import pytest

from plsc.checkpoint import ranking
from plsc.evaluation.roc import Roc

PAIRS = {"accuracy": 0.9, "std_accuracy": 0.01, "tar@0.001": 0.7, "threshold@0.001": 0.4}


def ijb():
    same = np.arange(40_000) < 1000
    scores = np.random.default_rng(0).normal(4.0 * same)
    return Roc(scores, same).figures((), (1e-5, 1e-4, 1e-3))[0]


@pytest.mark.parametrize("others", [{}, {"lfw": PAIRS}])
def test_ijb_ranks_a_step_by_its_tar(others):
    standing = ranking.judge({"ijbc": ijb(), **others}, None, None, is_the_start=False)
    assert standing.is_best
    assert standing.scores["ijbc"] == ijb()["tar@0.0001"]


def test_a_pair_lists_tar_can_be_the_metric_but_is_not_a_floor():
    ranking.require_metric("tar@0.001", {"lfw": PAIRS})
    assert ranking.judge({"lfw": PAIRS}, "tar@0.001", None, False).scores == {"lfw": 0.7}
    assert list(ranking.judge({"lfw": PAIRS}, None, None, False).floors["lfw"]) == ["accuracy"]
