"""What classification and retrieval need. The numbers of each option are among `plsc check`'s cases."""

import numpy as np
import paddle
import pytest

import passes
import plsc
from plsc.errors import UserError
from plsc.head import prediction
from tests.head import beyond_faces
from tests.head.bare import Bare

pytestmark = pytest.mark.usefixtures("fresh_program")


@pytest.mark.parametrize(
    "options", [{"sub_centers": 2}, {"loss": "Softmax", "bias": True}, {"center_dtype": "bfloat16", "k": 1}]
)
def test_top_k(options, monkeypatch):
    monkeypatch.setattr(prediction, "_BLOCK_CLASSES", 16)
    beyond_faces.top_k(**options)


@pytest.mark.parametrize(
    ("optimizer", "minimize"), [("AdamW", {}), ("Momentum", {"backbone_grad_clip": 0.5})]
)
def test_an_input_table_is_rewritten_after_minimize(optimizer, minimize):
    beyond_faces.input_table(optimizer, **minimize)


@pytest.mark.parametrize(("corrected", "learned"), [(True, 0.42), (False, 0.19)])
def test_the_correction_keeps_a_class_as_common_as_it_is(corrected, learned):
    shares = np.arange(1, 1001) ** -1.56
    head = plsc.LargeScaleClassifier(1000, 4, 0.1, loss="Softmax", sampling_correction=corrected)
    loss = head(paddle.full([64, 4], 0.5), paddle.static.data("y", [64], "int64"))
    schedule = paddle.optimizer.lr.PolynomialDecay(0.5, 600, end_lr=0.0)
    plsc.minimize(paddle.optimizer.Momentum(schedule, 0.9), loss)
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    for labels in np.random.default_rng(1).choice(1000, (600, 64), p=shares / shares.sum()):
        executor.run(feed={"y": labels})
        schedule.step()
    odds = np.exp(head.centers().sum(1) / 2)
    print(f"learned {odds[0] / odds.sum():.3f} of {shares[0] / shares.sum():.3f}")
    assert odds[0] / odds.sum() == pytest.approx(learned, abs=0.03)


@pytest.mark.parametrize("kernels", ["graph", "native"])
def test_a_batch_that_is_all_ignored_has_no_loss_and_no_gradient(kernels):
    bare = Bare(
        optimizer=paddle.optimizer.SGD(1.0), ignore_index=-1, kernels=kernels, sampling_correction=True
    )
    before = bare.head.centers()
    assert bare.run([-1] * 4) == 0
    np.testing.assert_array_equal(bare.head.centers(), before)
    with pytest.raises(ValueError, match="every label must be from 0 to 49"):
        bare.run([-1, -2, 0, 0])


def test_the_passes_leave_the_centres_to_the_head():
    bare = Bare(classes=5000, center_update="dense")
    main = paddle.static.default_main_program()
    startup = paddle.static.default_startup_program()
    assert passes.optimize_tables(main, startup) == []
    with pytest.raises(passes.PassError, match="center_update"):
        passes.optimize_table(main, bare.head.store.tables["centers"], startup)


def test_what_cannot_take_effect_is_refused():
    with pytest.raises(UserError, match="bias needs loss: Softmax"):
        plsc.LargeScaleClassifier(50, bias=True)
    with pytest.raises(UserError, match="wrong for your sampler"):
        plsc.LargeScaleClassifier(50, sampling_correction=True, sampler=lambda labels, *_: labels)
    head = plsc.LargeScaleClassifier(50, 4)
    labels = paddle.zeros([2], "int64")
    features = paddle.create_parameter([2, 4], "float32")
    with pytest.raises(UserError, match=r"weights\.detach"):
        head(features, labels, features[:, 0])
    with pytest.raises(UserError, match="one number for each label"):
        head(features, labels, paddle.ones([3]))
    plsc.minimize(paddle.optimizer.SGD(0.1), head(features, labels, paddle.static.data("weights", [2])))
    with pytest.raises(UserError, match="program of its own"):
        head.top_k(features)
    with pytest.raises(UserError, match="no bias"):
        head.biases()
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    with pytest.raises(ValueError, match="no weight may be negative"):
        executor.run(feed={"weights": np.array([1, -1], "float32")})
