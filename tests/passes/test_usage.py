"""The passes amid what users do around them: running first, saving, exporting, checking."""

import numpy as np
import paddle
import pytest
from paddle import _C_ops, nn, static

import passes
from examples import recommendation
from passes import ir
from tests.passes.programs import ROWS, WIDTH, Case, building, op_names, read, table_sized_ops

TABLE_BYTES = ROWS * WIDTH * 4


def lazy(main, startup):
    passes.optimize_table(main, "table_0", startup)


def run(program, feeds):
    executor = static.Executor()
    for feed in feeds:
        executor.run(program, feed=feed)


def dense_result(case, feeds):
    built = case.build()
    with static.scope_guard(static.Scope()):
        run(built.startup, [{}])
        run(built.main, feeds)
        return read("table_0")


def test_structure_and_reports():
    built = Case(loss_scale=8.0, unique=True).build()
    amp = passes.amp_pass(built.main, "table_0", unique_indices=True)
    assert table_sized_ops(built.main, [ROWS, WIDTH]) == {"gather", "gather_grad", "momentum_"}
    gather = passes.gather_optimization_pass(built.main, "table_0", unique_indices=True)
    assert table_sized_ops(built.main, [ROWS, WIDTH]) == {"gather", "sparse_momentum", "shadow_output"}
    last = passes.lazy_momentum_pass(built.main, "table_0", built.startup)
    assert [each.bytes_saved for each in (amp, gather, last)] == [
        2 * TABLE_BYTES,
        TABLE_BYTES,
        2 * TABLE_BYTES,
    ]
    assert gather.removed.keys() >= {"gather_grad", "momentum_"} and gather.added["sparse_momentum"] == 1
    assert str(gather).startswith("gather_optimization_pass(table_0): removed")
    assert "slower than the dense update; call lazy_momentum_pass next" in str(gather)
    assert "368 bytes" in str(gather) and last.added

    results = [value for op in built.main.global_block().ops for value in op.results() if value.initialized()]
    assert all(-1 not in value.shape for value in results if value.is_dense_tensor_type())
    names = op_names(built.main)
    assert min(map(names.index, ["scatter_", "assign_out_"])) > names.index("update_loss_scaling_")


def test_loss_scale_does_not_change_the_result():
    tables = []
    for scale in (1.0, 1024.0):
        built = Case(loss_scale=scale, clip="global_norm").build()
        lazy(built.main, built.startup)
        run(built.startup, [{}])
        run(built.main, Case(loss_scale=scale).feeds(20))  # with overflows
        passes.catch_up(built.main)
        tables.append(read("table_0"))
    assert np.isfinite(tables[0]).all()
    np.testing.assert_array_equal(*tables)


def test_passes_take_effect_in_the_middle_of_training():
    case = Case()
    executor = static.Executor()
    built = case.build()
    feeds = list(case.feeds(20))
    earlier = case.build()  # leaves a history under the same names, as a notebook's last run would
    lazy(earlier.main, earlier.startup)
    run(earlier.startup, [{}])
    run(earlier.main, feeds[:3])
    executor.run(built.startup)
    for step, feed in enumerate(feeds):
        if step in (8, 15):
            lazy(built.main, built.startup)
        executor.run(built.main, feed=feed, fetch_list=[built.loss])
    assert np.array(ir.scope_tensor(static.global_scope(), "table_0@steps@stored")) == 5
    assert passes.catch_up(built.main) == ["table_0"]
    np.testing.assert_allclose(read("table_0"), dense_result(case, feeds), atol=2e-6)


@pytest.mark.parametrize("case", [Case(), Case(axis=1), Case(mu=0.0)], ids=["rows", "columns", "no velocity"])
def test_a_saved_program_resumes_and_catches_up(case, tmp_path):
    built = case.build()
    feeds = list(case.feeds(20))
    path = str(tmp_path / "model")
    lazy(built.main, built.startup)
    run(built.startup, [{}])
    run(built.main, feeds[:9])
    static.save(built.main, path)
    scope = static.Scope()
    with static.scope_guard(scope):
        loaded = paddle.load(path + ".json")
        with pytest.raises(passes.PassError, match="run the startup program"):
            passes.catch_up(loaded)
        run(built.startup, [{}])
        static.load(built.main, path)
        run(built.main, feeds[9:14])
        passes.catch_up(built.main)
        run(built.main, feeds[14:])
    assert passes.catch_up(loaded, scope) == ["table_0"]
    with static.scope_guard(scope):
        np.testing.assert_allclose(read("table_0"), dense_result(case, feeds), atol=2e-6)


def test_export_from_a_clone_taken_before_the_passes(tmp_path):
    case = Case()
    executor = static.Executor()
    path = str(tmp_path / "model")
    built = case.build()
    feeds = list(case.feeds(12))
    twins = paddle.pir.IrMapping()
    plain = built.main.clone(twins)
    rows = twins.look_up(built.results[0])
    lazy(built.main, built.startup)
    run(built.startup, [{}])
    run(built.main, feeds)
    passes.catch_up(built.main)
    static.save_inference_model(
        path, [rows.get_defining_op().operand_source(1)], [rows], executor, program=plain
    )
    with static.scope_guard(static.Scope()):
        exported, (name,), fetch_list = static.load_inference_model(path, executor)
        (actual,) = executor.run(exported, feed={name: np.arange(6)}, fetch_list=fetch_list)
    np.testing.assert_allclose(actual, dense_result(case, feeds)[:6], atol=2e-6)


def test_a_lookup_after_the_update_sees_it():
    case = Case(unique=True)
    built = case.build()
    with static.program_guard(built.main, built.startup):
        table, index, _ = built.results[0].get_defining_op().operands_source()
        later = [paddle.gather(table, index), paddle.gather(table, paddle.arange(ROWS))]
    for update in ("sparse_momentum", "lazy"):

        def rewrite(main, startup, update=update):
            passes.optimize_table(main, "table_0", startup, update=update, unique_indices=True)

        assert passes.compare(built.main, built.startup, rewrite, case.feeds(10), later).largest < 2e-6


def test_buffers_that_are_cleared_before_the_update():
    with building() as (main, startup):
        table = paddle.create_parameter([ROWS, WIDTH], "float32", "table_0")
        index = paddle.assign(static.data("index", [3], "int64"))
        rows = paddle.ones([3, WIDTH])
        dense = _C_ops.gather_grad(table, index, rows, 0)
        for buffer in (index, rows):
            _C_ops.assign_out_(paddle.zeros(buffer.shape, buffer.dtype), buffer)
        paddle.optimizer.Momentum(0.1).apply_gradients([(table, dense)])

    def rewrite(main, startup):
        passes.optimize_table(main, "table_0", startup, unique_indices=True)

    assert passes.compare(main, startup, rewrite, [{"index": np.array([4, 2, 9])}] * 3).largest < 1e-6


@pytest.mark.parametrize("update", ["sparse_momentum", "lazy"])
def test_master_weights(update):
    """A CPU has no half-precision momentum, and its dense kernel skips the master copy: float32 stands in."""
    case = Case()
    built = case.build()
    feeds = list(case.feeds(15))
    start = paddle.nn.initializer.Constant(0.0)
    with static.program_guard(built.main, built.startup):
        master = paddle.pir.core.create_persistable_value("float32", case.shape, "master", initializer=start)
    for op in built.main.global_block().ops:
        if op.name() == "pd_op.momentum_" and op.operand_source(0).name == "table_0":
            op.operand(4).set_source(master)
            op.set_bool_attr("multi_precision", True)
    passes.optimize_table(built.main, "table_0", built.startup, update=update)
    run(built.startup, [{}])
    static.global_scope().find_var("master").get_tensor().set(read("table_0"), paddle.CPUPlace())
    run(built.main, feeds)
    passes.catch_up(built.main)
    np.testing.assert_allclose(read("master"), dense_result(case, feeds), atol=2e-6)
    np.testing.assert_array_equal(read("table_0"), read("master"))


def test_odd_lookups():
    """One row by a scalar, a bfloat16 cast, a sparse embedding, and a NaN gradient at padded places."""
    with building() as (main, startup):
        embedding = nn.Embedding(ROWS, WIDTH, padding_idx=-1, sparse=True, weight_attr="table_0")
        ids = static.data("ids", [2, -1], "int64")
        one = paddle.gather(embedding.weight, static.data("one", [], "int64"))
        half = paddle.gather(embedding.weight.astype("bfloat16"), ids[0, :1])
        loss = (
            paddle.sqrt(paddle.square(embedding(ids)).sum(-1)).sum()
            + one.sum()
            + half.astype("float32").sum()
        )
        paddle.optimizer.Momentum(0.01, weight_decay=0.1).minimize(loss)
    feeds = [{"ids": np.array([[step, ROWS - 1], [3, 3]]), "one": np.array(step + 1)} for step in range(8)]
    comparison = passes.compare(main, startup, lazy, feeds, [one])
    assert comparison.largest < 1e-6
    lazy(main, startup)
    assert table_sized_ops(main, [ROWS, WIDTH]) == {"gather", "scatter_"}
    run(startup, [{}])
    run(main, feeds)
    assert np.isfinite(read("table_0")).all()


def test_row_numbers_that_float32_cannot_hold():
    size = 2**24 + 3
    with building() as (main, startup):
        embedding = nn.Embedding(
            size, 1, size - 2, weight_attr=paddle.ParamAttr("table_0", nn.initializer.Constant(1))
        )
        paddle.optimizer.SGD(0.5).minimize(embedding(static.data("ids", [4], "int64")).sum())
    lazy(main, startup)
    run(startup, [{}])
    run(main, [{"ids": size - np.array([1, 2, 3, 1])}])
    np.testing.assert_array_equal(read("table_0")[[0, 1, -4, -3, -2, -1], 0], [1, 1, 1, 0.5, 1, 0])


def test_the_callers_mode_and_insertion_point_survive():
    built = Case().build()
    paddle.disable_static()
    lazy(built.main, built.startup)
    assert paddle.in_dynamic_mode()
    built = Case().build()
    with building() as (other, _):
        lazy(built.main, built.startup)
        paddle.ones([1])
    assert op_names(other) == ["full"]


def test_compare_finds_a_real_difference_and_disturbs_nothing():
    with building() as (main, startup):
        rows = nn.Embedding(ROWS, WIDTH, weight_attr="table_0")(static.data("ids", [3], "int64"))
        loss = paddle.square(nn.functional.dropout(rows) - 1).sum()
        warm_up = paddle.optimizer.lr.LinearWarmup(0.1, 3, 0.0, 0.1)
        paddle.optimizer.Momentum(warm_up).minimize(loss)
    text = str(main)
    feeds = [{"ids": np.array([step, step, 7])} for step in range(10)]
    exact = passes.compare(main, startup, lazy, feeds, [loss])
    assert exact.largest < 1e-5 and exact.differences.keys() >= {"table_0", "fetch_list[0]"}

    def sampled(main, startup):
        passes.optimize_table(main, "table_0", startup, update="sampled")

    inexact = passes.compare(main, startup, sampled, feeds)
    assert inexact.differences["table_0"] > 0.1 and "over 10 steps" in str(inexact)
    assert (str(main), warm_up.last_epoch, static.global_scope().find_var("table_0")) == (text, 0, None)


def test_recommendation_example(capsys):
    result = recommendation.measure(num_items=500_000, width=32, lookups=256, steps=8)
    assert result.loss_difference < 1e-6
    assert result.speedup > 2
    recommendation.main(["--items", "1000", "--steps", "2"])
    assert "times faster" in capsys.readouterr().out
