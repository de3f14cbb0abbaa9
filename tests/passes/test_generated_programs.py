"""Programs drawn from every variation, rewritten against unrewritten."""

import os

import numpy as np
import pytest
from paddle import static

import passes
from tests.passes.programs import Case, read, table_sized_ops

SEEDS = range(int(os.environ.get("PLSC_TEST_PROGRAMS", "32")))
STEPS = 30


def train(case, rewrite):
    built = case.build()
    for name in case.names:
        rewrite(built, name)
    executor, fetched = static.Executor(), []
    with static.scope_guard(static.Scope()):
        executor.run(built.startup)
        for feed in case.feeds(STEPS):
            fetched += executor.run(built.main, feed=feed, fetch_list=[built.loss, *built.results])
            if case.schedule:
                built.main.lr_scheduler.step()
        passes.catch_up(built.main)
        has_velocity = case.optimizer == "momentum" and case.mu > 0
        names = ["mix", *case.names, *(f"{name}_velocity_0" for name in case.names if has_velocity)]
        return built, fetched + [read(name) for name in names + ["loss_scaling_0"] * bool(case.loss_scale)]


@pytest.mark.parametrize("seed", SEEDS)
def test_exact_passes_keep_the_numbers(seed, short_history):
    case = Case.draw(seed)
    promise = {"unique_indices": case.unique}

    def sparse(built, name):
        order = [passes.amp_pass, passes.gather_optimization_pass]
        for each in order[:: 1 if seed % 2 else -1]:
            each(built.main, name, **promise)

    def lazy(built, name):
        sparse(built, name)
        passes.lazy_momentum_pass(built.main, name, built.startup, **promise)

    _, expected = train(case, lambda built, name: None)
    tolerance = 1e-12 if case.dtype == "float64" and not case.cast else 5e-6
    for rewrite in (sparse, lazy):
        built, actual = train(case, rewrite)
        for before, after in zip(expected, actual, strict=True):
            np.testing.assert_allclose(after, before, rtol=tolerance, atol=tolerance, err_msg=str(case))
    assert np.isfinite(expected[-1]).all()
    assert table_sized_ops(built.main, case.shape) <= {
        "gather",
        "index_select",
        "embedding",
        "scatter_",
        "put_along_axis_",
    }


def test_the_seeds_reach_every_variation():
    cases = [Case.draw(seed) for seed in range(32)]
    for field in vars(Case()):
        assert len({getattr(case, field) for case in cases}) > 1, field
    kinds = {kind for case in cases for kind in case.lookups}
    assert kinds == {"gather", "gather_column", "index_select", "embedding", "padded"}
    assert {case.clip for case in cases} == {None, "global_norm", "norm", "value"}
