"""Near misses: each is refused with its reason, and both programs stay as they were."""

import paddle
import pytest
from paddle import _C_ops, nn, static
from paddle.optimizer import SGD, Adagrad, Adam, Momentum, RMSProp

import passes
from tests.passes.programs import Case, building, op_names


def program(extra=None, optimizer=None, between=None, shape=(20, 4)):
    """`extra(table, index)` joins the loss; `between(table, gradient)` comes before the update."""
    with building() as (main, startup):
        table = paddle.create_parameter(list(shape), "float32", name="table")
        index = static.data("index", [3], "int64")
        loss = paddle.gather(table, index).sum() + (extra(table, index).sum() if extra else 0)
        optimizer = optimizer() if optimizer else Momentum(0.1, weight_decay=0.1)
        (pair,) = optimizer.backward(loss)
        changed = between(*pair) if between else None
        optimizer.apply_gradients([pair if changed is None else (table, changed)])
    return main, startup


def refused(main, startup, message, call=None):
    before = str(main), str(startup)
    with pytest.raises(passes.PassError, match=message):
        (call or (lambda: passes.optimize_table(main, "table", startup)))()
    assert (str(main), str(startup)) == before


def aside(function):
    def between(table, gradient):
        function(table, gradient)

    return between


def look_up_in_a_branch(table, gradient):
    index = paddle.zeros([1], "int64")
    static.nn.cond(index == 0, lambda: paddle.gather(table, index), lambda: paddle.zeros([1, 4]))


NEAR_MISSES = {
    "tied weights": (
        {"extra": lambda table, _: paddle.matmul(paddle.ones([2, 20]), table)},
        "matmul_grad.*untie",
    ),
    "a penalty on the table": ({"extra": lambda table, _: paddle.square(table)}, "square_grad"),
    "the table plus something": ({"extra": lambda table, _: table + paddle.ones([4])}, "add_grad"),
    "a lookup in a function of the table": (
        {"extra": lambda table, index: paddle.gather(paddle.tanh(table), index)},
        "tanh_grad",
    ),
    "both axes": ({"extra": lambda table, index: paddle.gather(table, index, 1)}, "both of its axes"),
    "an axis given at run time": (
        {"extra": lambda table, index: paddle.gather(table, index, static.data("axis", [1], "int32"))},
        "known at run time",
    ),
    "a logged gradient": ({"between": aside(lambda _, dense: dense.mean())}, "another consumer: pd_op.mean"),
    "a scaled copy to fetch": (
        {"between": aside(lambda _, dense: dense * 2)},
        "another consumer: pd_op.scale",
    ),
    "noise in place": (
        {"between": aside(lambda _, dense: _C_ops.add_(dense, paddle.rand([20, 4])))},
        "another consumer: pd_op.add_",
    ),
    "a shifted gradient": ({"between": lambda _, dense: dense + 1}, "pd_op.scale"),
    "a factor per column": ({"between": lambda _, dense: dense * paddle.rand([4])}, "pd_op.multiply"),
    "a clip that moves zero": ({"between": lambda _, dense: paddle.clip(dense, 1.0, 2.0)}, "pd_op.clip"),
    "L1 decay": (
        {"optimizer": lambda: Momentum(0.1, weight_decay=paddle.regularizer.L1Decay(0.1))},
        r"regulariser \(pd_op.sign\)",
    ),
    "RMSProp": ({"optimizer": lambda: RMSProp(0.1)}, "pd_op.rmsprop_"),
    "Adam with L2 decay": ({"optimizer": lambda: Adam(0.1, weight_decay=0.1)}, "L2 decay.*use AdamW"),
    "Adagrad with L2 decay": ({"optimizer": lambda: Adagrad(0.1, weight_decay=0.1)}, "L2 decay"),
    "amsgrad": ({"optimizer": lambda: Adam(0.1, amsgrad=True)}, 'amsgrad.*update="sampled"'),
    "equal betas": ({"optimizer": lambda: Adam(0.1, 0.9, 0.9)}, "beta1 0.9 and beta2 0.9 the error"),
    "no epsilon": ({"optimizer": lambda: Adam(0.1, epsilon=0.0)}, "epsilon is 0"),
    "rescale_grad": ({"optimizer": lambda: Momentum(0.1, rescale_grad=0.5)}, "rescale_grad"),
    "two updates": (
        {"between": aside(lambda table, dense: SGD(0.1).apply_gradients([(table, dense)]))},
        "2 optimizer ops",
    ),
    "a vector": ({"shape": (20,)}, "two dimensions"),
    "a reader of the whole table": ({"between": aside(lambda table, _: table.max())}, "pd_op.max reads all"),
    "a reader on the other axis": (
        {"between": aside(lambda table, _: paddle.gather(table, paddle.zeros([1], "int64"), 1))},
        "both of its axes",
    ),
    "a reader in a branch": ({"between": look_up_in_a_branch}, "control flow"),
    "decay per column": (
        {"between": aside(lambda table, _: _C_ops.multiply_(table, paddle.rand([4])))},
        "multiply_ changes table",
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    settings, message = NEAR_MISSES[name]
    refused(*program(**settings), message)


def test_a_reader_of_the_whole_table_stops_only_the_lazy_pass():
    for update in ("sparse_momentum", "sampled"):
        main, startup = program(between=aside(lambda table, _: table.max()))
        passes.optimize_table(main, "table", startup, update=update)
        assert "gather_grad" not in op_names(main)


def test_passes_with_wrong_arguments():
    main, startup = program()
    refused(
        main, startup, "one of: lazy", lambda: passes.optimize_table(main, "table", startup, update="lzy")
    )
    refused(main, startup, "not str", lambda: passes.amp_pass("table", main))
    weight = main.global_block().all_parameters()[0]
    refused(main, startup, r"weight\.name", lambda: passes.amp_pass(main, weight))
    passes.gather_optimization_pass(main, "table")
    for wrong in (main, None):
        refused(main, startup, "startup_program", lambda: passes.lazy_momentum_pass(main, "table", wrong))  # noqa: B023
    passes.sampled_momentum_pass(main, "table", startup)
    refused(
        main,
        startup,
        "already given table the sampled update",
        lambda: passes.lazy_momentum_pass(main, "table", startup),
    )


def test_a_pass_before_minimize():
    with building() as (main, startup):
        nn.Embedding(9, 2, weight_attr="table")(static.data("index", [3], "int64"))
    refused(main, startup, "optimizer.minimize")


def test_a_dtype_that_this_paddle_cannot_scatter():
    with building() as (main, startup):
        table = paddle.create_parameter(
            [9, 2], "bfloat16", "table", default_initializer=nn.initializer.Constant()
        )
        SGD(0.1).minimize(paddle.gather(table, static.data("index", [3], "int64")).astype("float32").sum())
    refused(main, startup, "cannot build.*bfloat16")


def test_how_a_name_picks_the_parameter():
    def three_tables():
        with building() as (main, _):
            index = static.data("index", [3], "int64")
            tables = [paddle.create_parameter([9, 2], "float32", name) for name in ("fc", "fc@0.w", "dist.w")]
            bias = paddle.create_parameter([2], "float32", "dist.b")
            Momentum(0.1).minimize(sum((paddle.gather(table, index) + bias).sum() for table in tables))
        return main

    main = three_tables()
    refused(main, None, "has: dist.b, dist.w, fc, fc@0.w", lambda: passes.amp_pass(main, "head"))
    refused(main, None, "several.*dist.w, fc@0.w", lambda: passes.amp_pass(main, ".w"))
    for given, picked in {"fc": "fc", "fc@": "fc@0.w", "dist": "dist.w"}.items():
        main = three_tables()
        assert passes.gather_optimization_pass(main, given).subject == picked
        (update,) = [op for op in main.global_block().ops if op.name() == "pd_op.sparse_momentum"]
        assert update.operand_source(0).name == picked


@pytest.mark.parametrize(
    ("optimizer", "update"),
    [("momentum", each) for each in ("sparse_momentum", "lazy", "sampled")]
    + [("sgd", "sparse_momentum"), ("sgd", "lazy"), ("adamw", "sampled"), ("adamw", "lazy")],
)
def test_running_the_passes_twice_is_harmless(optimizer, update):
    built = Case(optimizer=optimizer, loss_scale=8.0, clip="global_norm").build()
    passes.optimize_table(built.main, "table_0", built.startup, update=update)
    once = str(built.main), str(built.startup)
    for report in passes.optimize_table(built.main, "table_0", built.startup, update=update):
        assert not report.added and not report.removed
    assert (str(built.main), str(built.startup)) == once
