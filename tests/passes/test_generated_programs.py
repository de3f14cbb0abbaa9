"""Programs drawn from every variation, rewritten against unrewritten.

For many more: python -m tests.passes.test_generated_programs FIRST_SEED END_SEED
"""

import collections
import sys

import numpy as np
import paddle
import pytest
from paddle import static

import passes
from passes import ir
from passes.lazy import history
from passes.rewrites import runner
from tests.passes.programs import LOOKUPS, Case, read, table_sized_ops

SEEDS = range(40)
STEPS = 16
ROW_OPS = {"gather", "gather_nd", "index_select", "embedding", "scatter_", "put_along_axis_"}


def train(case, built, rewrite, steps):
    for name in case.names:
        rewrite(built, name)
    if case.schedule:
        built.main.lr_scheduler.step(0)
    executor = static.Executor()
    fetched = {}
    with static.scope_guard(static.Scope()):
        executor.run(built.startup)
        for step, feed in enumerate(case.feeds(steps)):
            values = executor.run(built.main, feed=feed, fetch_list=[built.loss, *built.results])
            fetched |= {(step, place): value for place, value in enumerate(values)}
            if case.schedule:
                built.main.lr_scheduler.step()
        passes.catch_up(built.main)
        return built, fetched | {name: read(name) for name in ir.variables(built.main) if "@" not in name}


def outcome(seed, routes=("sparse", "lazy"), steps=STEPS):
    """ "equal", or "refused" where that is due. Anything else fails."""
    case = Case.draw(seed)
    promise = {"unique_indices": case.unique}
    is_linear = case.optimizer in ("momentum", "sgd")

    def sparse(built, name):
        order = [passes.amp_pass, passes.gather_optimization_pass][: 1 + is_linear]
        for each in order[:: 1 if seed % 2 else -1]:
            each(built.main, name, **promise)

    def lazy(built, name):
        if seed % 3 == 0:
            sparse(built, name)
        passes.optimize_table(built.main, name, built.startup, **promise)

    if not is_linear and (case.own_decay or (case.decay and case.optimizer != "adamw")):
        with pytest.raises(passes.PassError, match="L2 decay"):
            train(case, case.build(), lazy, steps)
        return "refused"
    built, expected = train(case, case.build(), lambda built, name: None, steps)
    tolerance = 1e-12 if case.dtype == "float64" and not case.cast else 5e-6
    tolerance = tolerance if is_linear else 1e-4
    for route in routes:
        built = built if route == routes[0] else case.build()
        built, actual = train(case, built, {"sparse": sparse, "lazy": lazy}[route], steps)
        assert all("velocity" in name and not case.mu for name in expected.keys() - actual.keys())
        for key, after in actual.items():
            np.testing.assert_allclose(after, expected[key], tolerance, tolerance, err_msg=f"{key} of {case}")
    assert np.isfinite(expected["table_0"]).all()
    assert table_sized_ops(built.main, case.shape) <= ROW_OPS
    return "equal"


@pytest.mark.parametrize("seed", SEEDS)
def test_exact_passes_keep_the_numbers(seed, short_history):
    outcome(seed)


def test_the_seeds_reach_every_variation():
    cases = [Case.draw(seed) for seed in SEEDS]
    for field in vars(Case()):
        assert len({getattr(case, field) for case in cases}) > 1, field
    assert {kind for case in cases for kind in case.lookups} == set(LOOKUPS)
    assert {case.clip for case in cases} == {None, "global_norm", "norm", "value"}
    assert {case.optimizer for case in cases} == {"momentum", "sgd", "adam", "adamw", "Adagrad"}


if __name__ == "__main__":
    sys.tracebacklimit = 0  # Paddle formats the stack for each op that it builds.
    paddle.set_flags({"FLAGS_enable_pir_in_executor_trace_run": True})
    runner.is_rehearsed.set(True)  # A refused program is thrown away, so none needs a rehearsal.
    counts = collections.Counter()
    for number in range(*map(int, sys.argv[1:])):
        history.SWEEP_PERIOD = 4096 if number % 2 else 3
        try:
            counts[outcome(number, ["lazy"], steps=6)] += 1
        except Exception as error:
            counts["FAILED"] += 1
            print(number, str(error)[:1000], flush=True)
    print(dict(counts))
