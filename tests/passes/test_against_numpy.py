"""Each update against float64 NumPy, on a program whose backward is written by hand."""

import numpy as np
import paddle
import pytest
from paddle import _C_ops, static

import passes
from passes import ir
from passes.lazy import history, owner
from passes.lazy.table import LazyTable
from passes.optimizers.momentum import Momentum
from tests.passes.programs import building, op_names, read, table_sized_ops

ROWS = 40
WIDTH = 3
SCALE = 8.0
KEEP = 0.99
START = np.random.default_rng(0).normal(size=(ROWS, WIDTH))


def build(make_optimizer, *, keep=False, other_index=False):
    """The gradient of the rows `updated` is `table[looked_up] - target`: scaled, unscaled and clipped."""
    with building() as (main, startup):
        initializer = paddle.nn.initializer.Assign(START.astype("float32"))
        table = paddle.create_parameter([ROWS, WIDTH], "float32", "table", default_initializer=initializer)
        looked_up = static.data("looked_up", [-1], "int64")
        target = static.data("target", [-1, WIDTH])
        updated = static.data("updated", [-1], "int64") if other_index else looked_up
        dense = _C_ops.gather_grad(table, updated, (paddle.gather(table, looked_up) - target) * SCALE, 0)
        (dense,), _ = _C_ops.check_finite_and_unscale_([dense], paddle.full([1], SCALE))
        dense = dense * (1 / paddle.clip(paddle.sqrt(_C_ops.squared_l2_norm(dense)), min=1.0))
        if keep:
            _C_ops.multiply_(table, paddle.full([1], KEEP))
        schedule = paddle.optimizer.lr.LambdaDecay(0.1, lambda step: 1 + 0.9 * np.sin(step / 7))
        optimizer = make_optimizer(schedule)
        optimizer._dtype = paddle.float32  # which `backward` would set
        optimizer.apply_gradients([(table, dense)])
    return main, startup


def train(main, startup, step_in_numpy, steps, other_index=False):
    """Runs both; `step_in_numpy(weights, dense gradient, rows with a gradient, lr)` works in place."""
    executor = static.Executor()
    rng = np.random.default_rng(1)
    weights = START.copy()
    executor.run(startup)
    for _ in range(steps):
        # The last rows are never looked up.
        feed = {"looked_up": rng.choice(ROWS - 5, 4, replace=False), "target": rng.normal(size=(4, WIDTH))}
        feed["target"] = feed["target"].astype("float32")
        if other_index:
            feed["updated"] = rng.choice(6, 4) * 5
        updated = feed.get("updated", feed["looked_up"])
        gradient = np.zeros_like(weights)
        np.add.at(gradient, updated, weights[feed["looked_up"]] - feed["target"])
        gradient /= max(np.linalg.norm(gradient), 1.0)
        step_in_numpy(weights, gradient, np.unique(updated), main.lr_scheduler())
        executor.run(main, feed=feed)
        main.lr_scheduler.step()
    return weights


def momentum_in_numpy(mu, l2, nesterov, keep, sampled):
    velocity = np.zeros_like(START)

    def step(weights, gradient, rows, lr):
        rows = rows if sampled else slice(None)
        weights[rows] *= KEEP if keep else 1.0
        gradient = gradient[rows] + l2 * weights[rows]
        velocity[rows] = mu * velocity[rows] + gradient
        weights[rows] -= lr * (gradient + mu * velocity[rows] if nesterov else velocity[rows])

    return step, velocity


@pytest.mark.parametrize("update", ["sparse_momentum", "lazy", "sampled"])
@pytest.mark.parametrize(
    ("mu", "nesterov", "keep", "other_index"),
    [
        (0.9, False, False, False),
        (0.8, True, True, True),
        (0.0, False, True, False),
        (None, False, True, True),
    ],
)
def test_momentum_and_sgd(update, mu, nesterov, keep, other_index, short_history):
    def optimizer(lr):
        if mu is None:
            return paddle.optimizer.SGD(lr, weight_decay=0.02)
        return paddle.optimizer.Momentum(lr, mu, use_nesterov=nesterov, weight_decay=0.02)

    main, startup = build(optimizer, keep=keep, other_index=other_index)
    passes.optimize_table(main, "table", startup, update=update, unique_indices=not other_index)
    step, velocity = momentum_in_numpy(mu or 0.0, 0.02, nesterov, keep, sampled=update == "sampled")
    expected = train(main, startup, step, 200, other_index)
    passes.catch_up(main)
    np.testing.assert_allclose(read("table"), expected, atol=1e-5)
    if mu:
        np.testing.assert_allclose(read("table_velocity_0"), velocity, atol=1e-5)
    if update != "sparse_momentum":
        assert table_sized_ops(main, START.shape) == {"gather", "scatter_"}
        assert ("table_velocity_0" in ir.variables(main), "velocity" in str(startup)) == (bool(mu), bool(mu))
    assert ("argsort" in op_names(main)) == other_index


@pytest.mark.parametrize(("decoupled", "keep", "amsgrad"), [(False, False, False), (True, True, True)])
def test_sampled_adam(decoupled, keep, amsgrad):
    kind = paddle.optimizer.AdamW if decoupled else paddle.optimizer.Adam
    main, startup = build(lambda lr: kind(lr, weight_decay=0.1, amsgrad=amsgrad), keep=keep, other_index=True)
    passes.sampled_adam_pass(main, "table")
    first = np.zeros_like(START)
    second = np.zeros_like(START)
    peak = np.zeros_like(START)
    count = [0]
    beta1 = float(np.float32(0.9))
    beta2 = float(np.float32(0.999))

    def step(weights, gradient, rows, lr):
        count[0] += 1
        weights[rows] *= KEEP if keep else 1.0
        gradient = gradient[rows] + (0.0 if decoupled else 0.1 * weights[rows])
        weights[rows] *= 1 - 0.1 * lr * decoupled
        first[rows] = beta1 * first[rows] + (1 - beta1) * gradient
        second[rows] = beta2 * second[rows] + (1 - beta2) * gradient**2
        peak[rows] = np.maximum(peak[rows], second[rows]) if amsgrad else second[rows]
        spread = np.sqrt(peak[rows] / (1 - beta2 ** count[0])) + 1e-8
        weights[rows] -= lr * first[rows] / (1 - beta1 ** count[0]) / spread

    expected = train(main, startup, step, 60, other_index=True)
    np.testing.assert_allclose(read("table"), expected, atol=2e-5)
    np.testing.assert_allclose(read("table_moment1_0"), first, atol=1e-5)
    np.testing.assert_array_equal(read("table")[-5:], START[-5:].astype("float32"))
    assert table_sized_ops(main, START.shape) == {"gather", "scatter_"}


def test_stored_rows_lag_and_numpy_brings_them_up_to_date():
    main, startup = build(lambda lr: paddle.optimizer.Momentum(lr, 0.9, weight_decay=0.02))
    passes.optimize_table(main, "table", startup)
    step, velocity = momentum_in_numpy(0.9, 0.02, False, False, sampled=False)
    expected = train(main, startup, step, 130)
    with owner.lent(LazyTable.all_in(main), paddle.static.global_scope()):
        stored = [read("table"), read("table_velocity_0")]
        state = {field: read(name) for field, name in history.variable_names("table").items()}
    assert np.abs(stored[0] - expected).max() > 0.1
    current = history.current_tables(Momentum, stored, state["last_step"], state["products"])
    np.testing.assert_allclose(current, [expected, velocity], atol=1e-5)
    assert state["steps"] == 130
    assert state["products"].shape == (ROWS + 1, 4)
