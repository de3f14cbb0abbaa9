"""The head with Layers, samplers and weights as people write them, and what it leaves alone."""

import subprocess
import sys

import numpy as np
import paddle
import pytest

import plsc
from plsc.errors import UserError
from tests.launching import ROOT

static = paddle.static
FEATURES = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")
pytestmark = pytest.mark.usefixtures("fresh_program")


def inputs(batch):
    return static.data("x", [batch, 8], "float32"), static.data("y", [batch], "int64")


def started():
    executor = static.Executor()
    executor.run(static.default_startup_program())
    return executor


def afresh(work, *arguments):
    programs = static.program_guard(static.Program(), static.Program())
    with programs, paddle.utils.unique_name.guard(), static.scope_guard(static.Scope()):
        paddle.seed(0)
        return work(*arguments)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_reading_does_not_change_how_centres_train(dtype, tmp_path):
    def trained(reads):
        head = plsc.LargeScaleClassifier(1000, 8, 0.005, center_dtype=dtype)
        plsc.minimize(paddle.optimizer.Momentum(0.1, 0.9, weight_decay=5e-3), head(*inputs(4)))
        predicting = static.Program()
        with static.program_guard(predicting, static.Program()):
            best = head.top_k(static.data("x", [4, 8], "float32"))
        executor = started()
        for step in range(12):
            executor.run(feed={"x": FEATURES[:4], "y": np.arange(4)})
            if reads and step % 3 == 0:
                executor.run(predicting, {"x": FEATURES[:4]}, [best.classes])
                head.centers()
                if dtype == "bfloat16":  # A float32 table is caught up in place, which rounds otherwise.
                    static.save(static.default_main_program(), f"{tmp_path}/model")
        return head.centers()

    np.testing.assert_array_equal(afresh(trained, True), afresh(trained, False))


@pytest.mark.parametrize("kernels", ["graph", "native"])
def test_a_sampler_may_read_the_embeddings_and_later_feeds(kernels):
    x, y = inputs(4)
    features = paddle.nn.Linear(8, 8)(x)
    hard = static.data("hard", [2], "int64")
    strongest = features.abs().sum(0).argmax().reshape([1]) + 80

    def sampler(*_):
        return paddle.concat([hard, strongest])

    head = plsc.LargeScaleClassifier(100, 8, 0.1, scale=4, sampler=sampler, kernels=kernels)
    plsc.minimize(paddle.optimizer.SGD(0.1), head(features, y))
    executor = started()
    before = head.centers()
    feed = {"x": FEATURES[:4], "y": np.arange(4), "hard": np.array([50, 60])}
    (third,) = executor.run(feed=feed, fetch_list=[strongest])
    assert np.flatnonzero((head.centers() != before).any(1)).tolist() == [0, 1, 2, 3, 50, 60, *third]


@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_layer_starts_from_weights_set_on_it_and_can_be_called_again(is_set_first):
    net = paddle.nn.Linear(8, 4)
    head = plsc.LargeScaleClassifier(100, 4)
    weights = {"weight": FEATURES[:, :4], "bias": np.ones(4, "float32")}
    (x, y) = inputs(8)
    if is_set_first:
        net.set_state_dict(weights)
    predicting = static.Program()
    with static.program_guard(predicting, static.Program()):
        features = net(static.data("x", [8, 8]))
    plsc.minimize(paddle.optimizer.SGD(0.0), head(net(x), y))
    if not is_set_first:
        net.set_state_dict(weights)
    with static.program_guard(predicting, static.Program()):
        best = head.top_k(features)
    executor = started()
    executor.run(feed={"x": FEATURES, "y": np.arange(8)})
    found, classes = executor.run(predicting, {"x": FEATURES}, [features, best.classes])
    np.testing.assert_allclose(found, FEATURES @ FEATURES[:, :4] + 1, atol=1e-5)
    directions = head.centers() / np.linalg.norm(head.centers(), axis=1, keepdims=True)
    np.testing.assert_array_equal(classes[:, 0], (found @ directions.T).argmax(1))


@pytest.mark.system
@pytest.mark.parametrize("kernels", ["graph", "native"])
def test_weighted_and_ignored_examples_average_over_all_runs(kernels):
    labels = np.array([0, -1, -1, -1, 1, 2, 3, 4])
    weights = np.float32([3, 1, 1, 1, 0.5, 2, 0, 7])

    def trained(runs):
        (x, y) = inputs(8 // runs)
        net = paddle.nn.Linear(8, 8)
        head = plsc.LargeScaleClassifier(10, 8, 1.0, "Softmax", ignore_index=-1, kernels=kernels)
        loss = head(net(x), y, static.data("w", [8 // runs]))
        plsc.minimize(paddle.optimizer.Momentum(1.0, 0.9), loss, accumulate_steps=runs)
        executor = started()
        for part in np.split(np.arange(8), runs) * 3:
            executor.run(feed={"x": FEATURES[part], "y": labels[part], "w": weights[part]})
        return np.r_[head.centers(), np.array(static.global_scope().find_var(net.weight.name).get_tensor())]

    for runs in (2, 4):
        np.testing.assert_allclose(afresh(trained, runs), afresh(trained, 1), atol=1e-5)


def test_a_weighted_loss_with_other_terms_is_not_accumulated():
    x, y = inputs(4)
    features = paddle.nn.Linear(8, 8)(x)
    loss = plsc.LargeScaleClassifier(10, 8, ignore_index=-1)(features, y) + features.square().mean()
    with pytest.raises(UserError, match="accumulate_steps needs the classifier's loss as it is"):
        plsc.minimize(paddle.optimizer.SGD(1.0), loss, accumulate_steps=2)


def test_top_k_gives_true_probabilities_under_the_default_settings():
    shares = 1 / np.arange(1, 20_001) ** 1.5
    head = plsc.LargeScaleClassifier(len(shares), 8, loss="Softmax")
    plsc.minimize(paddle.optimizer.SGD(0.5), head(*inputs(64)))
    assert head.store.options.sample_ratio < 0.5
    predicting = static.Program()
    with static.program_guard(predicting, static.Program()):
        best = head.top_k(static.data("x", [1, 8]))
    executor = started()
    ones = np.full((64, 8), 0.7, "float32")
    random = np.random.default_rng(0)
    for _ in range(400):
        executor.run(feed={"x": ones, "y": random.choice(len(shares), 64, p=shares / shares.sum())})
    (learned,) = executor.run(predicting, {"x": ones[:1]}, [best.probabilities])
    assert learned.item() == pytest.approx(1 / shares.sum(), abs=0.06)


@pytest.mark.system
def test_the_root_logger_is_left_alone():
    script = (
        "import logging, plsc; plsc.init(); plsc.minimize; root = logging.getLogger();"
        "print(root.level, root.handlers)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "30 []\n"
