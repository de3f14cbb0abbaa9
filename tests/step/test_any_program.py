"""Programs as people write them: each gives the numbers of its plain form, or is refused."""

import contextlib

import numpy as np
import paddle
import pytest

import passes
import plsc
from plsc import scope
from plsc.errors import UserError

pytestmark = pytest.mark.usefixtures("fresh_program")
KERNELS = pytest.mark.parametrize("kernels", ["graph", "native"])


class Small:
    """A Linear and a head of 200 classes, in programs and a scope of their own."""

    def __init__(self, ratio=1.0, features=lambda x: x, batch=8, **options):
        self.main = paddle.static.Program()
        self.startup = paddle.static.Program()
        self.scope = paddle.static.Scope()
        self.executor = paddle.static.Executor()
        with self.entered(), paddle.utils.unique_name.guard():
            self.x = paddle.static.data("x", [batch, 6])
            self.y = paddle.static.data("y", [batch], "int64")
            self.linear = paddle.nn.Linear(6, 8)
            self.head = plsc.LargeScaleClassifier(200, 8, ratio, **options)
            self.loss = self.head(features(self.linear(self.x)), self.y)
        (self.table,) = (each for each in self.main.global_block().all_parameters() if each.shape[0] == 200)

    @contextlib.contextmanager
    def entered(self):
        with paddle.static.program_guard(self.main, self.startup), paddle.static.scope_guard(self.scope):
            yield

    def minimize(self, total=lambda model: model.loss, optimizer=lambda: paddle.optimizer.SGD(0.01), **more):
        with self.entered():
            self.step = plsc.minimize(optimizer(), total(self), **more)
            paddle.seed(0)
            self.executor.run(self.startup)
        return self

    def run(self, number, fetch=None, program=None, rows=8, poison=1):
        x = np.random.default_rng(number).normal(1, 2, (rows, 6)).astype("float32") * poison
        feed = {"x": x, "y": (np.arange(rows) + 8 * number) % 200}
        return self.executor.run(
            program or self.main, feed, [self.loss if fetch is None else fetch], scope=self.scope
        )[0]

    def weights(self):
        with self.entered():
            return np.concatenate([scope.read(self.linear.weight.name), self.head.centers()]).astype(
                "float64"
            )

    def moved(self, steps=1):
        before = self.weights()
        for number in range(steps):
            self.run(number)
        return self.weights() - before


def momentum():
    return paddle.optimizer.Momentum(0.002, 0.9, weight_decay=0.5)


@KERNELS
@pytest.mark.parametrize("accumulate_steps", [1, 2])
def test_a_penalty_on_the_centres_moves_them(kernels, accumulate_steps):
    def build(weight):
        model = Small(0.1, kernels=kernels)
        total = (lambda m: m.loss + weight * m.table.square().sum()) if weight else lambda m: m.loss
        return model.minimize(total, accumulate_steps=accumulate_steps)

    plain = build(0)
    penalised = build(5)
    expected = -0.01 * 10 * plain.weights()[6:]
    found = penalised.moved(accumulate_steps) - plain.moved(accumulate_steps)
    np.testing.assert_allclose(found[6:], expected, atol=2e-6)
    assert "a separate term on the centres" in str(penalised.step.plan)


def test_a_term_on_the_labels_centres_moves_those_alone():
    plain = Small(0.1).minimize()
    pulled = Small(0.1).minimize(lambda m: m.loss + paddle.gather(m.table, m.y).sum())
    expected = np.where(np.arange(200) < 8, -0.01, 0)[:, None] * np.ones(8)
    np.testing.assert_allclose((pulled.moved() - plain.moved())[6:], expected, atol=2e-6)


def test_a_term_that_cannot_take_effect_is_refused():
    with pytest.raises(UserError, match=r"center_update: sampled .* separate term"):
        Small(0.1, center_update="sampled").minimize(lambda m: m.loss + m.table.sum())


@pytest.mark.parametrize("update", ["lazy", "sampled"])
def test_an_op_that_only_reads_the_centres_sees_them_as_they_are(update):
    model = Small(0.1, center_update=update, kernels="native")
    with model.entered():
        seen = paddle.assign(model.table)
    model.minimize(optimizer=momentum).moved(4)
    expected = model.weights()[6:]
    np.testing.assert_allclose(model.run(4, seen), expected, atol=1e-7)


@KERNELS
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
def test_a_clone_sees_current_centres_with_or_without_catch_up(kernels, dtype, tolerance):
    model = Small(0.1, kernels=kernels, center_dtype=dtype)
    twins = paddle.pir.IrMapping()
    clone = model.main.clone(twins)
    with paddle.static.program_guard(clone):
        whole = paddle.assign(twins.look_up(model.table))
    model.minimize(optimizer=momentum).moved(8)
    expected = model.weights()[6:]
    assert model.step.plan.heads[0].update == "lazy"
    np.testing.assert_allclose(model.run(0, whole, clone), expected, atol=1e-6)
    assert passes.catch_up(model.main, model.scope) == [model.table.name]
    with model.entered():
        np.testing.assert_allclose(
            scope.read(model.table.name).astype("float32"), expected, rtol=tolerance, atol=1e-7
        )
    np.testing.assert_allclose(model.weights()[6:], expected, rtol=tolerance, atol=1e-7)


def in_a_branch(condition, function, value):
    return paddle.static.nn.cond(condition, lambda: function(value), lambda: value * 1)


@pytest.mark.parametrize(
    ("function", "slope"),
    [(lambda loss: loss**2, lambda value: 2 * value), (paddle.log1p, lambda value: 1 / (1 + value))],
)
def test_a_function_of_the_loss(function, slope):
    plain = Small().minimize()
    other = Small().minimize(lambda m: function(m.loss))
    before = plain.weights()
    value = plain.run(0)
    np.testing.assert_allclose(other.moved() / slope(value), plain.weights() - before, rtol=1e-2, atol=1e-5)


def test_a_margin_with_a_branch():
    def branching(cosine, norm):
        return in_a_branch(paddle.shape(cosine)[0] > 1, lambda value: value - 0.35, cosine)

    np.testing.assert_allclose(
        Small(loss=branching).minimize().moved(), Small(loss="CosFace").minimize().moved(), atol=1e-5
    )


def test_a_skipped_step_leaves_all_state_alone_in_a_branch_too():
    def trained(wrap):
        def features(x):
            norm = paddle.nn.BatchNorm1D(8)
            memory = paddle.create_parameter([8], "float32", is_bias=True)
            memory.trainable = False
            memory.stop_gradient = True
            paddle.assign(memory + x.detach().mean(0), memory)
            state.extend([norm._mean, norm._variance, memory])
            return wrap(norm, x)

        state = []
        model = Small(features=features).minimize()
        for number, poison in enumerate([1, np.nan, 1]):
            model.run(number, poison=poison)
        with model.entered():
            return np.concatenate([model.weights().ravel(), *(scope.read(each.name) for each in state)])

    plain = trained(lambda norm, x: norm(x))
    branch = trained(lambda norm, x: in_a_branch(paddle.shape(x)[0] > 1, norm, x))
    np.testing.assert_allclose(branch, plain, rtol=1e-4, atol=1e-6, equal_nan=False)


@KERNELS
def test_a_batch_norm_that_is_called_twice(kernels):
    def written_out(norm, maps):
        centred = maps - maps.mean([0, 2, 3], keepdim=True)
        unit = centred * paddle.rsqrt(centred.square().mean([0, 2, 3], keepdim=True) + 1e-5)
        return unit * norm.weight.reshape([1, 2, 1, 1]) + norm.bias.reshape([1, 2, 1, 1])

    def moved(apply, kernels):
        def features(x):
            norm = paddle.nn.BatchNorm2D(2)
            return apply(norm, apply(norm, x.reshape([8, 2, 2, 2])).tanh()).flatten(1)

        return Small(features=features, kernels=kernels).minimize().moved(3)

    np.testing.assert_allclose(
        moved(lambda norm, maps: norm(maps), kernels), moved(written_out, "graph"), atol=1e-4
    )


@KERNELS
def test_an_empty_batch_is_refused_and_moves_nothing(kernels):
    model = Small(0.1, batch=-1, kernels=kernels).minimize()
    model.run(0)
    before = model.weights()
    with pytest.raises(ValueError, match="must not be empty"):
        model.run(1, rows=0)
    assert np.array_equal(model.weights(), before)


def normed(**attributes):
    return lambda x: paddle.nn.BatchNorm2D(2, **attributes)(x.reshape([8, 2, 2, 2])).flatten(1)


def test_a_batch_norm_without_scale_and_bias_trains_like_one_with_both_frozen():
    frozen = {name: paddle.ParamAttr(trainable=False) for name in ("weight_attr", "bias_attr")}
    expected = Small(features=normed(**frozen)).minimize().moved(3)
    moved = Small(features=normed(weight_attr=False, bias_attr=False)).minimize().moved(3)
    np.testing.assert_allclose(moved, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("absent", ["weight_attr", "bias_attr"])
def test_a_batch_norm_with_only_one_of_them_is_refused(absent):
    with pytest.raises(UserError, match="only a scale or only a bias"):
        Small(features=normed(**{absent: False})).minimize()
