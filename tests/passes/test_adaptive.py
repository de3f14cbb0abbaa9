"""Lazy Adam, AdamW and Adagrad against their dense updates in float64."""

import numpy as np
import paddle
import pytest
from paddle import static

import passes
from passes.lazy import history
from passes.optimizers import adamw
from tests.passes.programs import building, minimize, read, table_sized_ops

ROWS = 300
LR = 0.01
# The gradients of the columns lie far above epsilon, around it, and far below.
SIZES = np.array([1, 1e-3, 1e-5, 1e-6, 1e-7, 1e-8, 1e-10], "float32")
START = np.random.default_rng(0).normal(0, 0.1, (ROWS, len(SIZES))).astype("float32")


def rate(step):
    """A warm-up, waves, a pause and a drop."""
    return (
        min(1, (step + 1) / 20)
        * (0.6 + 0.4 * np.cos(step / 9))
        * (step // 50 != 3)
        * (0.1 if step > 400 else 1)
    )


def build(kind, settings):
    with building() as (main, startup):
        attr = paddle.ParamAttr("table", initializer=paddle.nn.initializer.Assign(START))
        rows = paddle.nn.Embedding(*START.shape, weight_attr=attr)(static.data("ids", [3], "int64"))
        loss = (rows * static.data("gradient", [3, len(SIZES)])).sum()
        optimizer = getattr(paddle.optimizer, kind)(paddle.optimizer.lr.LambdaDecay(LR, rate), **settings)
        minimize(optimizer, loss, loss_scale=64.0, doubles_every=100)
    passes.optimize_table(main, "table", startup)
    static.Executor().run(startup)
    return main


@pytest.mark.system
@pytest.mark.parametrize(
    ("kind", "settings", "period"),
    [
        ("Adam", {}, 4096),
        ("AdamW", {"weight_decay": 0.1}, 50),
        ("AdamW", {"weight_decay": 0.1, "beta2": 0.95}, 4096),
        ("Adagrad", {"epsilon": 1e-6}, 4096),
    ],
)
def test_long_gaps_a_schedule_overflows_and_a_resume(kind, settings, period, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "SWEEP_PERIOD", period)
    main = build(kind, settings)
    random = np.random.default_rng(1)
    executor = static.Executor()
    weights = START.astype(float)
    first = 0
    second = 0
    taken = 0
    beta1, beta2 = (float(np.float32(each)) for each in (0.9, settings.get("beta2", 0.999)))
    for step in range(700):
        ids = (ROWS * random.random(3) ** 4).astype("int64")  # A few rows often, and most seldom.
        rows = (SIZES * random.normal(size=(3, len(SIZES)))).astype("float32")
        lr = LR * rate(step)
        if overflows := step in (0, 31, 32, 33, 500):
            rows[0, 0] = np.inf
        if step == 350:
            passes.save(main, tmp_path / "half")
            schedule = main.lr_scheduler.state_dict()
            main = build(kind, settings)
            main.lr_scheduler.set_state_dict(schedule)
            passes.load(main, tmp_path / "half")
        executor.run(main, feed={"ids": ids, "gradient": rows})
        main.lr_scheduler.step()
        if overflows:
            continue
        gradient = np.zeros_like(weights)
        taken = taken + 1
        np.add.at(gradient, ids, rows)
        if kind == "Adagrad":
            second = second + gradient**2
            weights -= lr * gradient / (np.sqrt(second) + 1e-6)
            continue
        first = beta1 * first + (1 - beta1) * gradient
        second = beta2 * second + (1 - beta2) * gradient**2
        weights *= 1 - lr * settings.get("weight_decay", 0)
        weights -= lr * first / (1 - beta1**taken) / (np.sqrt(second / (1 - beta2**taken)) + 1e-8)
    passes.catch_up(main)
    print(f"{kind} {settings}: largest error {abs(read('table') - weights).max():.1e}")
    np.testing.assert_allclose(read("table"), weights, rtol=0, atol=2e-5)
    assert abs(weights - START).max() > 2 * LR
    lookup = {"embedding"} if kind == "Adagrad" else set()  # Its idle rows do not move, so the lookup stays.
    assert table_sized_ops(main, START.shape) == {"gather", "scatter_", *lookup}


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.99, 0.999), (0.5, 0.9), (0.95, 0.98)])
@pytest.mark.parametrize("start", [1, 3, 7, 300])
def test_the_stated_bound_holds_for_any_second_moment_and_a_rough_schedule(betas, start):
    series = adamw.Series.shortest(*betas, 1e-8)
    (beta1, beta2) = betas
    with building() as (main, _):
        products = static.data("products", [1, series.width], "float64")
        lr, *powers = (static.data(name, [1], "float64") for name in ("lr", "first", "second"))
        opened = series.opened(powers[1])
        advanced = series.advanced(products, lr, powers, paddle.ones([1], "float64"), None)
    roots = np.geomspace(1e-13, 1e-3, 200)
    executor = static.Executor()
    slot = np.ones((1, series.width))
    moved = 0
    farthest = 0
    worst = 0
    for age in range(int(8 / (1 - beta1))):
        step = start + max(age, 1)
        lr = float(age % 5 < 2)
        feed = {"products": slot, "lr": [lr], "first": [beta1**step], "second": [beta2**step]}
        (slot,) = executor.run(
            main, {key: np.array(each) for key, each in feed.items()}, [advanced if age else opened]
        )
        if age:
            move = beta1**age / (1 - beta1**step) / (roots * np.sqrt(beta2**age / (1 - beta2**step)) + 1e-8)
            moved = moved + lr * move
            farthest = farthest + move
            worst = np.maximum(worst, abs(adamw.AdamW.caught_up([0, 1, roots**2], slot[0])[0] + moved))
    assert (worst / farthest).max() <= adamw.ERROR_BOUND
