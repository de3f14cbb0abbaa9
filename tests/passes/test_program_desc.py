"""ProgramDesc programs. This file also runs on Paddle 2.6, with paddle2-requirements.txt."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import static

import passes
from examples import paddle2_program

ROWS = 30
WIDTH = 4
NAME = "dist@fc@rank@00000"
START = np.random.default_rng(0).normal(size=(ROWS, WIDTH))
IS_PADDLE_2 = paddle.__version__.startswith("2.")


@pytest.fixture(autouse=True)
def program_desc_mode():
    with paddle2_program.program_desc_mode():
        yield


def append(op_type, x, **attrs):
    """Paddle 3's tensor functions mostly reject a ProgramDesc's variables."""
    block = static.default_main_program().global_block()
    out = block.create_var(
        name=paddle.utils.unique_name.generate(op_type), dtype=attrs.get("out_dtype", x.dtype)
    )
    block.append_op(type=op_type, inputs={"X": x}, outputs={"Out": out}, attrs=attrs)
    return out


def build(axis=0, scale=None, clip=False, cast=False, index_dtype="int64", optimizer=None, extra=None):
    main = static.Program()
    startup = static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        start = (START.T if axis else START).astype("float32")
        initializer = paddle.nn.initializer.Assign(np.ascontiguousarray(start))
        table = static.create_parameter(list(start.shape), "float32", NAME, default_initializer=initializer)
        source = paddle.cast(table, "float64") if cast else table
        index = static.data("index", [-1], index_dtype)
        target = static.data("target", [WIDTH, -1] if axis else [-1, WIDTH], "float32")
        rows = paddle.gather(source, index, axis=axis)
        rows = paddle.cast(rows, "float32") if cast else rows
        loss = paddle.mean(paddle.nn.functional.square_error_cost(rows, target))
        if extra:
            loss = loss + paddle.mean(extra(table, index))
        grad_clip = paddle.nn.ClipGradByGlobalNorm(0.3) if clip else None
        optimizer = optimizer or paddle.optimizer.Momentum(0.5, 0.9, weight_decay=0.01, grad_clip=grad_clip)
        if scale:
            optimizer = static.amp.decorate(optimizer, init_loss_scaling=scale, decr_every_n_nan_or_inf=1)
        optimizer.minimize(loss)
    return main, startup, loss


def op_types(program):
    return [op.type for op in program.global_block().ops]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"axis": 1, "scale": 1024.0},
        {"index_dtype": "int32", "clip": True},
        {"axis": 1, "scale": 1024.0, "clip": True},
        {"cast": True, "scale": 1024.0},
        {"scale": 1024.0, "amp_first": True},
        {"scale": 1024.0, "clip": True, "amp_first": True},
    ],
    ids=str,
)
def test_against_numpy(settings):
    if settings.get("clip") and not IS_PADDLE_2:
        pytest.skip("Paddle 3 cannot build gradient clipping in a ProgramDesc")
    settings = dict(settings)
    order = [passes.gather_optimization_pass, passes.amp_pass][
        :: -1 if settings.pop("amp_first", False) else 1
    ]
    main, startup, _ = build(**settings)
    executor = static.Executor()
    rng = np.random.default_rng(1)
    weights = START.copy()
    velocity = np.zeros_like(START)
    executor.run(startup)
    for each in order * 2:
        each(main, "dist@fc@rank")
    for step in range(40):
        index = rng.integers(0 if IS_PADDLE_2 or settings.get("axis") else -ROWS, ROWS, rng.integers(1, 12))
        target = rng.normal(size=(len(index), WIDTH)).astype("float32")
        gradient = np.zeros_like(START)
        if settings.get("scale") and step % 9 == 4:
            target[0, 0] = np.inf  # Paddle zeroes every gradient, and momentum carries on
        else:
            np.add.at(gradient, index, 2 * (weights[index] - target) / target.size)
        if settings.get("clip"):
            gradient *= 0.3 / max(np.linalg.norm(gradient), 0.3)
        velocity = 0.9 * velocity + gradient + 0.01 * weights
        weights -= 0.5 * velocity
        target = np.ascontiguousarray(target.T) if settings.get("axis") else target
        executor.run(
            main, feed={"index": index.astype(settings.get("index_dtype", "int64")), "target": target}
        )
    actual = np.array(static.global_scope().find_var(NAME).get_tensor())
    np.testing.assert_allclose(actual.T if settings.get("axis") else actual, weights, atol=5e-6)

    assert op_types(main).count("sparse_momentum") == 1 and not {"gather_grad", "momentum"} & {
        *op_types(main)
    }
    block = main.global_block()
    assert not block.has_var(NAME + "@GRAD")
    roles = [name for op in block.ops if op.has_attr("op_role_var") for name in op.attr("op_role_var")]
    assert roles and all(block.has_var(name) for name in roles)


def test_a_pass_takes_effect_after_a_run():
    main, startup, loss = build()
    executor = static.Executor()
    feed = {"index": np.array([1, 2]), "target": np.ones((2, WIDTH), "float32")}
    executor.run(startup)
    executor.run(main, feed=feed, fetch_list=[loss])
    report = passes.gather_optimization_pass(main, NAME)
    assert report.removed == {"gather_grad": 1, "momentum": 1} and report.bytes_saved == START.size * 4
    executor.run(main, feed=feed, fetch_list=[loss])
    (rows,) = executor.run(main, feed=feed, fetch_list=[NAME + "@GRAD@ROWS"])
    assert rows.shape == (2, WIDTH)


def test_amp_pass_alone():
    main, startup, loss = build(scale=8.0)
    feeds = [{"index": np.array([step, 2, 2]), "target": np.ones((3, WIDTH), "float32")} for step in range(9)]
    assert (
        passes.compare(main, startup, lambda main, _: passes.amp_pass(main, NAME), feeds, [loss]).largest
        < 1e-6
    )
    passes.amp_pass(main, NAME)
    assert op_types(main)[-2:] == ["gather_grad", "momentum"]
    assert not passes.amp_pass(main, NAME).added


def test_compare():
    main, startup, loss = build(scale=8.0)
    feeds = [{"index": np.array([step, 2, 2]), "target": np.ones((3, WIDTH), "float32")} for step in range(9)]
    comparison = passes.compare(
        main, startup, lambda main, _: passes.gather_optimization_pass(main, NAME), feeds, [loss]
    )
    assert comparison.largest < 1e-6 and NAME in comparison.differences


def with_logged_gradient():
    main, startup, loss = build()
    with static.program_guard(main, startup):
        append("mean", main.global_block().var(NAME + "@GRAD"))
    return main, startup, loss


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build(extra=lambda table, _: append("square", table)), "square_grad"),
        (lambda: build(extra=lambda table, _: append("scale", table, scale=2.0)), r"another gradient.*scale"),
        (lambda: build(extra=paddle.gather), "gather_grad, gather_grad"),
        (lambda: build(optimizer=paddle.optimizer.Adam()), "updated by adam"),
        (
            lambda: build(optimizer=paddle.optimizer.Momentum(weight_decay=paddle.regularizer.L1Decay(1.0))),
            "regul",
        ),
        (with_logged_gradient, "another consumer: mean"),
    ],
)
def test_refusals(make, message):
    main, _, _ = make()
    before = main.desc.serialize_to_string()
    with pytest.raises(passes.PassError, match=message):
        passes.gather_optimization_pass(main, "dist@fc@rank")
    assert main.desc.serialize_to_string() == before


def test_wrong_name_and_passes_that_need_pir():
    main, startup, _ = build()
    with pytest.raises(passes.PassError, match=f"the program has: {NAME}"):
        passes.amp_pass(main, "head")
    with pytest.raises(passes.PassError, match="needs a PIR program"):
        passes.lazy_momentum_pass(main, NAME, startup)


def test_example():
    losses = paddle2_program.main()
    assert losses[-1] < losses[0] / 10


@pytest.mark.system
def test_passes_import_without_plsc():
    check = "import sys, passes; sys.exit('plsc' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=Path(passes.__file__).parents[1], check=True)
