import numpy as np
import paddle
import pytest

import plsc
from passes import ir
from plsc import scope
from plsc.device import base
from plsc.errors import UserError
from plsc.trials.scenario import Scenario
from tests.head.bare import Bare

pytestmark = pytest.mark.usefixtures("fresh_program")


def everything():
    return {name: scope.read(name) for name in ir.variables(paddle.static.default_main_program())}


def convolutional(optimizer, kernels="auto", frozen=0, **minimize):
    layers = paddle.nn
    backbone = layers.Sequential(
        *(layers.Conv2D(3, 4, 3), layers.BatchNorm2D(4), layers.PReLU(4), layers.Flatten()),
        *(layers.Linear(16, 8), layers.BatchNorm1D(8)),
    )
    for parameter in backbone.parameters()[:frozen]:
        parameter.trainable = False
        parameter.stop_gradient = True
    x = paddle.static.data("x", [6, 3, 4, 4])
    y = paddle.static.data("y", [6], "int64")
    head = plsc.LargeScaleClassifier(40, 8, 0.3, "AdaFace", kernels=kernels)
    step = plsc.minimize(optimizer(), head(backbone(x), y), **minimize)
    executor = paddle.static.Executor()
    random = np.random.default_rng(0)
    executor.run(paddle.static.default_startup_program())

    def run(poison=None):
        images = random.normal(size=(6, 3, 4, 4)).astype("float32")
        images[0, 0, 0, 0] = poison or 0
        return executor.run(feed={"x": images, "y": random.integers(40, size=6)}, fetch_list=[step.skipped])[
            0
        ]

    return run, step, backbone


@pytest.mark.parametrize("kernels", ["graph", "native"])
@pytest.mark.parametrize("optimizer", [paddle.optimizer.Momentum, paddle.optimizer.AdamW])
def test_nothing_moves_on_overflow(optimizer, kernels):
    run, _, _ = convolutional(optimizer, kernels)
    assert not run()
    before = everything()
    for poison in (np.nan, np.inf, 1e30):  # the last overflows only the variance
        assert run(poison)
    moved = [name for name, value in everything().items() if not np.array_equal(value, before[name])]
    assert moved == ["sampler_step_0"]
    assert not run()
    assert not np.array_equal(scope.read("batch_norm2d_0.w_1"), before["batch_norm2d_0.w_1"])


@pytest.mark.parametrize("kernels", ["graph", "native"])
def test_a_trainable_prelu_above_frozen_layers(kernels):
    run, _, backbone = convolutional(paddle.optimizer.Momentum, kernels, frozen=6)
    before = everything()
    assert not run()
    frozen = backbone[0].weight.name
    slope = backbone[2]._weight.name
    np.testing.assert_array_equal(scope.read(frozen), before[frozen])
    assert not np.array_equal(scope.read(slope), before[slope])


def test_state_names_are_what_a_resume_needs():
    _, step, _ = convolutional(paddle.optimizer.Momentum, loss_scaling=plsc.LossScaling(), accumulate_steps=2)
    assert [name for name in step.state_names if "velocity" not in name] == [
        "adaface_norms_0",
        "loss_scale_0",
        "loss_scale_bad_steps_0",
        "loss_scale_good_steps_0",
        "sampler_step_0",
    ]
    assert "linear_0.w_0_velocity_0" in step.state_names and not any(
        "centers" in name for name in step.state_names
    )


def test_parameters_that_share_a_gradient_are_unscaled_once():
    first, second = (paddle.create_parameter([3], "float32", name=name) for name in ("first", "second"))
    plsc.minimize(paddle.optimizer.SGD(1.0), (first + second).sum(), loss_scaling=plsc.LossScaling(64))
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    before = everything()
    executor.run()
    for name in ("first", "second"):
        np.testing.assert_allclose(before[name] - scope.read(name), 1, rtol=1e-6)


def test_two_heads_on_one_backbone_both_learn():
    features = paddle.create_parameter([4, 8], "float32")
    labels = paddle.static.data("y", [4], "int64")
    losses = [
        plsc.LargeScaleClassifier(classes, 8, 0.5, "CosFace", scale=16)(features, labels)
        for classes in (20, 30)
    ]
    plsc.minimize(paddle.optimizer.Momentum(0.003), losses[0] + losses[1])
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    history = np.array([executor.run(feed={"y": np.arange(4)}, fetch_list=losses) for _ in range(100)])
    assert (history[-1] < history[0] / 10).all()


def test_minimizing_twice_is_refused():
    with pytest.raises(UserError, match="already been called"):
        plsc.minimize(paddle.optimizer.Momentum(), Bare().loss)


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(base, "_loaded", {})


@pytest.mark.usefixtures("no_compiler")
def test_without_a_compiler_auto_says_so_and_trains(caplog):
    model = Bare()
    assert np.isfinite(model.run([0, 1, 2, 3]))
    assert "native_head_pass" not in [report.name for report in model.step.reports]
    (line,) = caplog.messages
    assert "no-such-compiler" in line and "built-in ops" in line


@pytest.mark.usefixtures("no_compiler")
def test_without_a_compiler_native_is_an_error():
    with pytest.raises(UserError, match="kernels: native cannot be built"):
        Bare(kernels="native")


@pytest.mark.parametrize(
    ("limit", "route"), [("backbone_grad_clip", "fused"), ("grad_norm_clip", "separate")]
)
def test_only_clipping_the_centres_costs_the_fused_update_and_the_log_says_so(limit, route, caplog):
    step = Scenario({"kernels": "native"}, {limit: 5.0}).build().step
    assert [each.note for each in step.reports if each.name == "native_head_pass"] == [f"{route} update"]
    assert ("backbone_grad_clip clips the backbone alone" in caplog.text) == (route == "separate")


def test_both_limits_apply_the_backbones_first():
    scenario = Scenario(minimize={"backbone_grad_clip": 1.0, "grad_norm_clip": 3.0}, lr=0.05)
    np.testing.assert_array_less(scenario.errors(), scenario.tolerance)
