"""`optimize_tables`, and what `compare` makes of a difference."""

import numpy as np
import paddle
import pytest
from paddle import nn, static

import passes
from tests.passes.programs import building, op_names

ROWS = 10_000
FEEDS = [{"ids": ids} for ids in np.random.default_rng(0).integers(40, size=(12, 5, 3))]


def test_every_table_that_gains_is_taken_and_the_others_are_explained():
    with building() as (main, startup):
        ids = static.data("ids", [-1, 3], "int64")

        def embedding(name, rows=ROWS, **settings):
            return nn.Embedding(rows, 4, weight_attr=paddle.ParamAttr(name, **settings))

        plain = embedding("plain")
        tied = embedding("tied")
        decayed = embedding("decayed", regularizer=paddle.regularizer.L1Decay(0.01))
        tables = [plain, tied, decayed, embedding("small", 40), embedding("frozen", trainable=False)]
        total = sum(each(ids[:, column]) for each in tables for column in range(3))
        total = nn.Linear(4, 4)(total + embedding("busy")(paddle.arange(ROWS // 2)).mean(0))
        loss = paddle.matmul(total, tied.weight, transpose_y=True).square().mean()
        paddle.optimizer.Adam(0.01, epsilon=1e-4, grad_clip=nn.ClipGradByGlobalNorm(1e-3)).minimize(loss)
    assert passes.compare(main, startup, passes.optimize_tables, FEEDS, [loss]).largest < 1e-5
    left = {report.subject: report.left for report in passes.optimize_tables(main, startup)}
    assert left.pop("plain") == ""
    reasons = {
        "tied": "untie",
        "decayed": "regulariser",
        "small": "fewer than",
        "busy": "5,000 of its 10,000",
    }
    assert left.keys() == reasons.keys()
    for name, reason in reasons.items():
        assert reason in left[name]
    assert op_names(main).count("gather_grad") == 1  # for the three lookups of `decayed`
    before = str(main)
    again = passes.optimize_tables(main, startup)
    assert {report.subject for report in again} == {"plain", *reasons}
    assert str(main) == before


def test_before_minimize_it_is_refused():
    with building() as (main, startup):
        nn.Embedding(ROWS, 4)(static.data("ids", [3], "int64"))
    with pytest.raises(passes.PassError, match=r"optimizer\.minimize"):
        passes.optimize_tables(main, startup)


def verdict(transform, lr, steps, update="lazy"):
    with building() as (main, startup):
        ids = static.data("ids", [6], "int64")
        start = nn.initializer.Assign(np.random.default_rng(1).normal(0, 0.3, (200, 4)).astype("float32"))
        rows = nn.Embedding(200, 4, weight_attr=paddle.ParamAttr("table", initializer=start))(ids)
        loss = (transform(rows, ids) - 1).square().mean()
        paddle.optimizer.Momentum(lr, 0.9, weight_decay=1e-2).minimize(loss)
    feeds = [{"ids": ids} for ids in np.random.default_rng(0).integers(20, size=(steps, 6))]

    def rewrite(main, startup):
        passes.optimize_table(main, "table", startup, update=update)

    return passes.compare(main, startup, rewrite, feeds, [loss]).verdict


def test_compare_tells_a_wrong_rewrite_from_noise_and_from_chaos():
    def noisy(rows, ids):
        return rows + nn.functional.class_center_sample(ids, 200, 20)[1].astype("float32").mean() / 100

    def chaotic(rows, _):
        return paddle.sin(8 * rows)

    assert "are the same" in verdict(lambda rows, _: rows, 0.02, 30)
    assert "changes the numbers" in verdict(lambda rows, _: rows, 0.02, 30, "sampled")
    assert "not repeatable" in verdict(noisy, 0.02, 30)
    assert "amplifies rounding" in verdict(chaotic, 0.5, 200)
    assert "changes the numbers" in verdict(chaotic, 0.5, 200, "sampled")
