"""Any way to read or write a lazy table gives the dense table's numbers, or an error."""

import threading

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import passes
from passes import ir, patches

static = paddle.static
ROWS = 40
WIDTH = 3
START = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("float32")
OPTIMIZERS = {
    "momentum": lambda: paddle.optimizer.Momentum(0.05, 0.9, weight_decay=0.01),
    "sgd": lambda: paddle.optimizer.SGD(0.05, weight_decay=0.01),
    "adamw": lambda: paddle.optimizer.AdamW(0.01, weight_decay=0.1),
}


class Model:
    """A table in a scope of its own, with a training program for each optimizer."""

    def __init__(self, lazy, *optimizers):
        paddle.enable_static()
        patches.install()  # by which the dense model, too, may call its Layer in two programs
        self.scope = static.Scope()
        self.executor = static.Executor()
        self.mains = []
        startups = [static.Program() for _ in optimizers]
        with paddle.utils.unique_name.guard():
            for optimizer, startup in zip(optimizers, startups, strict=True):
                main = static.Program()
                with static.program_guard(main, startup), static.scope_guard(self.scope):
                    start = paddle.ParamAttr("table", paddle.nn.initializer.Assign(START))
                    self.layer = paddle.nn.Embedding(ROWS, WIDTH, weight_attr=start)
                    self.loss = (self.layer(static.data("ids", [-1], "int64")) - 1).square().sum()
                    OPTIMIZERS[optimizer]().minimize(self.loss)
                    if lazy:
                        passes.optimize_table(main, "table", startup)
                self.mains.append(main)
        reader = static.Program()
        with static.program_guard(reader, static.Program()):
            self.rows = self.layer(static.data("ids", [-1], "int64"))
        self.main = main
        self.reader = reader
        for startup in startups:
            self.executor.run(startup, scope=self.scope)
        self.looked_up()

    def train(self, ids, program=None, fetch=None):
        return self.executor.run(program or self.main, {"ids": np.array(ids)}, fetch, scope=self.scope)

    def looked_up(self):
        return self.executor.run(self.reader, {"ids": np.arange(ROWS)}, [self.rows], scope=self.scope)[0]

    def tensor(self):
        return self.scope.find_var("table").get_tensor()


READERS = {
    "another program": Model.looked_up,
    "the scope": lambda model: np.array(model.tensor()),
    "state_dict": lambda model: np.array(model.main.state_dict("param", model.scope)["table"]),
    "a nested fetch": lambda model: model.train([0], fetch=[[model.loss, model.loss], model.layer.weight])[2],
}
WRITERS = {
    "the scope": lambda model, values: model.tensor().set(values, paddle.CPUPlace()),
    "the Layer": lambda model, values: model.layer.set_state_dict({"weight": values}),
    "the program": lambda model, values: model.main.set_state_dict(
        {"table": ir.host_tensor(values)}, model.scope
    ),
}
IDS = st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=4)


@pytest.mark.system
@pytest.mark.parametrize("optimizers", [("momentum", "adamw"), ("sgd", "momentum")], ids="+".join)
def test_any_order_of_training_reading_saving_loading_and_cloning(optimizers, tmp_path, short_history):
    class Machine(RuleBasedStateMachine):
        @initialize()
        def build(self):
            self.models = [Model(lazy, *optimizers) for lazy in (False, True)]
            self.is_saved = False
            self.found = []

        def both(self, act):
            results = []
            for number, model in enumerate(self.models):
                with static.scope_guard(model.scope):
                    results.append(act(model, number))
            return results

        @rule(batches=st.lists(IDS, min_size=1, max_size=7), which=st.integers(0, 1))
        def train(self, batches, which):
            self.both(lambda model, _: [model.train(ids, model.mains[which]) for ids in batches])

        @rule(ids=IDS)
        def train_a_clone(self, ids):
            self.both(lambda model, _: model.train(ids, model.main.clone()))

        @rule(name=st.sampled_from(list(READERS)))
        def read(self, name):
            self.found = self.both(lambda model, _: READERS[name](model))

        @rule(name=st.sampled_from(list(WRITERS)), factor=st.integers(-2, 2))
        def write(self, name, factor):
            self.both(lambda model, _: WRITERS[name](model, factor * START))

        @rule()
        def save(self):
            self.is_saved = self.both(lambda model, at: static.save(model.main, f"{tmp_path}/{at}"))

        @precondition(lambda self: self.is_saved)
        @rule()
        def load_each_others(self):
            self.both(lambda model, at: static.load(model.main, f"{tmp_path}/{1 - at}"))

        @invariant()
        def agree(self):
            if self.found:
                np.testing.assert_allclose(*self.found, atol=2e-4)

        def teardown(self):
            if hasattr(self, "models"):
                np.testing.assert_allclose(*(model.looked_up() for model in self.models), atol=2e-4)

    chosen = settings(max_examples=8, stateful_step_count=20, derandomize=True, deadline=None)
    Machine.TestCase.settings = settings(
        chosen, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    Machine.TestCase().runTest()


def test_a_tensor_that_was_kept_shows_no_stale_rows_and_can_be_set():
    dense, lazy = (Model(each, "momentum") for each in (False, True))
    for model in (dense, lazy):
        kept = model.tensor()
        for step in range(5):
            model.train([step])
        assert kept._is_initialized() == (model is dense)
        kept.set(2 * START, paddle.CPUPlace())
        model.train([7])
    np.testing.assert_allclose(lazy.looked_up(), dense.looked_up(), atol=1e-5)


def test_a_thread_that_reads_while_another_trains_sees_whole_steps():
    dense = Model(False, "momentum")
    lazy = Model(True, "momentum")
    steps = range(60)
    history = [dense.looked_up()] + [(dense.train([step % ROWS]), dense.looked_up())[1] for step in steps]
    lazy.train([0])
    seen = [lazy.looked_up()]
    trainer = threading.Thread(target=lambda: [lazy.train([step % ROWS]) for step in steps[1:]])
    trainer.start()
    while trainer.is_alive():
        seen.append(lazy.looked_up())
    for table in seen:
        assert min(np.abs(table - each).max() for each in history) < 1e-4
    np.testing.assert_allclose(lazy.looked_up(), history[-1], atol=1e-4)


def test_a_value_of_another_program_is_refused_in_plain_words():
    model = Model(True, "momentum")
    other = static.Program()
    with ir.appending_to(other):
        doubled = model.loss * 2
    with pytest.raises(passes.PassError, match="a value of another program"):
        model.executor.run(other, fetch_list=[doubled], scope=model.scope)
