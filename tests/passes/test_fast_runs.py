"""A run neither prints the program nor copies its feeds, and an edited program runs as edited."""

import gc
import weakref

import numpy as np
import paddle
import pytest
from paddle import _C_ops, nn, static

import passes
from passes import ir
from tests.passes.programs import building

IDS = np.array([1, 2])
X = np.array([[1, 2], [3, 4]], np.float32)


@pytest.fixture(autouse=True)
def all_arrays_are_large(monkeypatch):
    monkeypatch.setattr(ir, "_LEAST_SHARED_BYTES", 0)


def rewritten(more):
    """A function that runs `more(x)` beside a lazy table, and that value."""
    with building() as (main, startup):
        rows = nn.Embedding(50, 4, weight_attr="table")(static.data("ids", [2], "int64"))
        value = more(static.data("x", [2, 2], "float32"))
        paddle.optimizer.Momentum(0.1, 0.9).minimize(rows.square().sum())
    passes.optimize_table(main, "table", startup)
    executor = static.Executor()
    executor.run(startup)
    return lambda x=X: executor.run(main, {"ids": IDS, "x": x}, [value])[0], value


def test_a_step_does_not_print_the_program(printed_programs):
    run, _ = rewritten(lambda x: x + 1)
    run()
    run()
    assert printed_programs
    printed_programs.clear()
    np.testing.assert_array_equal([run(), run(2 * X)], [X + 1, 2 * X + 1])
    assert not printed_programs


def set_attribute(op):
    op.set_bool_attr("transpose_y", True)
    return X @ (2 * X).T


def rewire(op):
    op.operand(1).set_source(op.operand_source(0))
    return X @ X


def replace_uses(op):
    op.operand_source(1).replace_all_uses_with(op.operand_source(0))
    return X @ X


def insert(op):
    with ir.inserting_before(op):
        _C_ops.scale_(op.operand_source(1), 3.0, 0.0, True)
    return X @ (6 * X)


def exchange_an_op(op):
    old = op.operand_source(1).get_defining_op()
    with ir.inserting_before(op):
        op.operand(1).set_source(_C_ops.multiply(*old.operands_source()))
    old.erase()
    return X @ (X * X)


@pytest.mark.parametrize("edit", [set_attribute, rewire, replace_uses, insert, exchange_an_op])
def test_a_program_that_is_edited_later_runs_as_edited(edit):
    run, product = rewritten(lambda x: paddle.matmul(x, _C_ops.add(x, x)))
    op = product.get_defining_op()
    np.testing.assert_array_equal(run(), X @ (2 * X))
    expected = edit(op)
    np.testing.assert_array_equal(run(), expected)


def test_a_shared_feed_outlives_its_executor():
    """Or the executor's thread would need Python's lock while the executor's deletion waits for it."""
    array = X.copy()
    watched = weakref.ref(array)
    rewritten(lambda x: x + 1)[0](array)
    del array
    gc.collect()
    assert watched() is not None


def test_a_feed_is_not_copied(monkeypatch):
    fed = {}
    feed = paddle.base.core.set_feed_variable

    def note(scope, tensor, name, place):
        fed[name] = tensor._ptr()
        feed(scope, tensor, name, place)

    monkeypatch.setattr(paddle.base.core, "set_feed_variable", note)
    rewritten(lambda x: x + 1)[0]()
    assert fed["x"] == X.ctypes.data


@pytest.mark.parametrize(
    "more",
    [
        lambda x: _C_ops.scale_(x, 2.0, 0.0, True),
        lambda x: _C_ops.scale_(x.reshape([4]), 2.0, 0.0, True).reshape([2, 2]),
        lambda x: x.reshape([4]).scale(2.0).reshape([2, 2]),
        lambda x: x.scale(2.0),
    ],
)
@pytest.mark.parametrize("array", [X.copy(), np.asfortranarray(X), np.repeat(X, 2, 1)[:, ::2]])
def test_a_fed_array_is_read_as_it_lies_and_never_changed(more, array):
    np.testing.assert_array_equal(rewritten(more)[0](array), 2 * X)
    np.testing.assert_array_equal(array, X)
