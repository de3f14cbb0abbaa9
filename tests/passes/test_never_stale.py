"""However a lazy table is saved, loaded, exported or evaluated, it is the dense one."""

import pickle

import numpy as np
import paddle
import pytest
from paddle import nn, static

import passes
from passes.lazy import owner
from passes.lazy.table import LazyTable
from tests.passes.programs import building, read

ROWS = 60
START = np.random.default_rng(0).normal(0, 0.3, (ROWS, 4)).astype("float32")
FEEDS = [
    {"users": ids[:, :2], "items": ids[:, 2]}
    for ids in np.random.default_rng(1).integers(ROWS, size=(24, 2, 3))
]
OPTIMIZERS = {
    "momentum": lambda: paddle.optimizer.Momentum(0.02, 0.9, weight_decay=0.1),
    "no velocity": lambda: paddle.optimizer.Momentum(0.02, 0.0, weight_decay=0.5),
    "adamw": lambda: paddle.optimizer.AdamW(0.02, weight_decay=0.1),
}


def table():
    attr = paddle.ParamAttr("table", initializer=nn.initializer.Assign(START))
    return nn.Embedding(*START.shape, padding_idx=3, weight_attr=attr)


class Model:
    """Two towers on one table."""

    def __init__(self, optimizer="adamw", lazy=True, steps=0):
        with building() as (self.main, self.startup):
            self.users = static.data("users", [-1, 2], "int64")
            self.embedding = table()
            self.vectors = self.embedding(self.users)
            items = self.embedding(static.data("items", [-1], "int64"))
            self.earlier_clone = self.main.clone()
            OPTIMIZERS[optimizer]().minimize(((self.vectors.sum(1) * items).sum(1) - 1).square().sum())
        self.scope = static.Scope()
        self.executor = static.Executor()
        if lazy:
            passes.optimize_table(self.main, "table", self.startup)
        self.executor.run(self.startup, scope=self.scope)
        self.train(FEEDS[:steps])

    def train(self, feeds):
        for feed in feeds:
            self.executor.run(self.main, feed=feed, scope=self.scope)

    def __call__(self, function, *arguments, **keywords):
        with static.scope_guard(self.scope):
            return function(*arguments, **keywords)

    def stored(self):
        return self(read, "table")


def assert_dense(actual, optimizer="adamw", steps=24):
    np.testing.assert_allclose(actual, Model(optimizer, False, steps).stored(), atol=1e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("module", [passes, static])
@pytest.mark.parametrize(("saver", "loader"), [(True, False), (False, True), (True, True)])
def test_either_program_goes_on_from_what_the_other_saved(optimizer, module, saver, loader, tmp_path):
    first = Model(optimizer, saver, 12)
    second = Model(optimizer, loader, 5)
    path = str(tmp_path / "half")
    first(module.save, first.main, path)
    second(module.load, second.main, path)
    second.train(FEEDS[12:])
    second(passes.catch_up, second.main)
    assert_dense(second.stored(), optimizer)


def test_a_file_with_rows_that_lag_loads_only_with_its_history(tmp_path):
    """As `paddle.static.save` wrote it before it caught tables up."""
    first = Model("momentum", steps=12)
    path = str(tmp_path / "half")
    with owner.lent(LazyTable.all_in(first.main), first.scope):
        state = {each.name: first(read, each.name) for each in first.main.list_vars() if each.persistable}
    (tmp_path / "half.pdparams").write_bytes(pickle.dumps({"table": state.pop("table")}))
    (tmp_path / "half.pdopt").write_bytes(pickle.dumps(state))
    second = Model("momentum", steps=3)
    plain = Model("momentum", lazy=False)
    second(static.load, second.main, path)
    assert_dense(second.stored(), "momentum", 12)
    with pytest.raises(passes.PassError, match=r"out of date.*passes\.save"):
        plain(passes.load, plain.main, path)


def test_state_dicts():
    model = Model(steps=24)
    with owner.lent(LazyTable.all_in(model.main), model.scope):
        lagging = model.stored()
    assert abs(lagging - Model(lazy=False, steps=24).stored()).max() > 0.01
    assert_dense(np.array(model.main.state_dict(scope=model.scope)["table"]))
    model.train(FEEDS[:3])
    model(static.set_program_state, model.main, {"table": START})
    model(passes.catch_up, model.main)
    np.testing.assert_array_equal(model.stored(), START)


def test_a_program_of_its_own_a_clone_and_a_fetch_see_current_rows():
    model = Model(steps=8)
    with building() as (apart, _):
        whole = table().weight * 1
    assert_dense(model.executor.run(apart, fetch_list=[whole], scope=model.scope)[0], steps=8)
    model.train(FEEDS[8:16])
    model(model.executor.run, model.earlier_clone, FEEDS[0])
    assert_dense(model.stored(), steps=16)
    model.train(FEEDS[16:23])
    assert_dense(model(model.executor.run, model.main, FEEDS[23], [model.embedding.weight])[0])


def test_two_scopes_with_one_name_are_kept_apart():
    models = {name: Model(name, steps=24) for name in OPTIMIZERS}
    for name, model in models.items():
        model(model.executor.run, model.earlier_clone, FEEDS[0])
        assert_dense(model.stored(), name)


def test_a_second_program_takes_the_table_over_as_it_is():
    first = Model(steps=12)
    second = Model(lazy=False)
    first(passes.optimize_table, second.main, "table", second.startup)
    second.scope = first.scope
    second.train(FEEDS[12:])
    second(passes.catch_up, second.main)
    assert_dense(second.stored())


def test_a_reader_that_is_added_later_is_refused():
    model = Model(steps=2)
    with static.program_guard(model.main):
        model.embedding.weight.max()
    with pytest.raises(passes.PassError, match="max was added after the lazy pass"):
        model.train(FEEDS[:1])


@pytest.mark.parametrize("module", [passes, static])
def test_one_tower_is_exported_with_its_own_ids_and_the_table_alone(module, tmp_path):
    model = Model(steps=24)
    path = str(tmp_path / "model")
    model(
        module.save_inference_model, path, [model.users], [model.vectors], model.executor, program=model.main
    )
    exported, names, fetches = static.load_inference_model(path, model.executor)
    assert names == ["users"] and "@" not in str(exported) and "moment" not in str(exported)
    (rows,) = model.executor.run(exported, {"users": np.arange(ROWS).reshape(-1, 2)}, fetches)
    expected = Model(lazy=False, steps=24).stored()
    expected[3] = 0
    np.testing.assert_allclose(rows.reshape(ROWS, -1), expected, atol=1e-5)


@pytest.mark.parametrize("wrong", [-1, ROWS, -2 * ROWS])
def test_an_id_out_of_range_is_still_an_error(wrong):
    with pytest.raises((ValueError, IndexError)):
        Model().train([{**FEEDS[0], "items": np.array([0, wrong])}])
