"""What the head promises beside its numbers."""

import numpy as np
import paddle
import pytest

import plsc
from passes import ir
from plsc import scope
from plsc.errors import UserError
from plsc.kernels.head import reference
from plsc.settings.groups import MARGINS
from tests.head.bare import Bare

KERNELS = ["graph", "native"]
pytestmark = pytest.mark.usefixtures("fresh_program")


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("loss", ["ArcFace", "SphereFace", "AdaFace"])
def test_features_on_opposite_or_without_their_centre_stay_finite(loss, kernels):
    model = Bare(loss=loss, kernels=kernels, sample_ratio=1.0)
    model.head.store.assign(3, {"centers": np.zeros((1, 1, 8), "float32")})
    centers = model.head.centers()
    features = np.stack([centers[0], -3 * centers[1], np.zeros(8, "float32"), centers[9]])
    scope.write("features", features)
    expected = reference.Head(*MARGINS[loss], adaptive=loss == "AdaFace")(
        features.astype(float), np.arange(4), centers[:, None].astype(float), np.arange(50)
    )
    assert model.run(np.arange(4)) == pytest.approx(expected[0], rel=1e-3)
    assert np.isfinite(scope.read("features")).all() and np.isfinite(model.head.centers()).all()


@pytest.mark.system
@pytest.mark.parametrize("kernels", KERNELS)
def test_training_far_past_convergence_stays_finite(kernels):
    model = Bare(classes=4, kernels=kernels, sample_ratio=1.0, scale=256)
    losses = [model.run(np.arange(4)) for _ in range(400)]
    assert np.isfinite(losses).all() and losses[-1] < 1e-6


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_sample_of_the_target_alone(kernels):
    assert Bare(classes=10, sample_ratio=0.1, kernels=kernels).run([7, 7, 7, 7]) == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("update", ["lazy", "sampled"])
@pytest.mark.parametrize("kernels", KERNELS)
def test_no_op_of_a_step_is_as_large_as_the_table(kernels, update, dtype):
    scaling = {"loss_scaling": plsc.LossScaling()}
    model = Bare(
        100_003,
        kernels=kernels,
        center_update=update,
        center_dtype=dtype,
        sample_ratio=0.001,
        minimize=scaling,
    )
    model.run([1, 2, 3, 100_002])
    by_rows = {
        "parameter",
        "data",
        "gather",
        "scatter_",
        "index_put_",
        "plsc_softmax_cpu",
        "plsc_update_cpu_",
    }

    def touches_the_table(op):
        values = [each for each in [*op.operands_source(), *op.results()] if each.initialized()]
        return any(each.is_dense_tensor_type() and max(each.shape, default=0) > 50_000 for each in values)

    ops = list(filter(touches_the_table, ir.walk(paddle.static.default_main_program().global_block())))
    assert ops
    for op in ops:
        assert ir.kind(op) in by_rows
        if ir.kind(op) == "gather":
            assert op.result(0).shape[0] <= 100


def test_sampling_stands_before_the_backbone():
    x = paddle.static.data("x", [4, 3])
    y = paddle.static.data("y", [4], "int64")
    plsc.minimize(paddle.optimizer.Momentum(), plsc.LargeScaleClassifier(50, 8)(paddle.nn.Linear(3, 8)(x), y))
    kinds = [ir.kind(op) for op in paddle.static.default_main_program().global_block().ops]
    assert kinds.index("plsc_sample_cpu") < min(
        i for i, kind in enumerate(kinds) if kind in ("matmul", "linear_v2")
    )


def start_values(**options):
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        return Bare(dim=300, **options).head.centers()


def test_start_values_follow_seed_and_class_alone():
    centers = start_values(classes=15_000, kernels="graph")  # more than one block
    np.testing.assert_array_equal(centers, start_values(classes=15_000, kernels="native"))
    np.testing.assert_array_equal(centers[:300], start_values(classes=300))
    assert centers.std() == pytest.approx(0.01, rel=0.01)
    some = np.concatenate([centers[:300], start_values(classes=300, seed=1)])
    assert np.abs(np.corrcoef(some) - np.eye(600)).max() < 0.33  # as for independent rows of 300 numbers


def test_paddle_s_own_minimize_differentiates_the_plain_head():
    features = paddle.create_parameter([4, 8], "float32", name="features")
    head = plsc.LargeScaleClassifier(20, 8, 1.0, sub_centers=2, interclass_filtering_threshold=0.5)
    paddle.optimizer.SGD(1.0).minimize(head(features, paddle.static.data("y", [4], "int64")))
    executor = paddle.static.Executor()
    names = ["features", "dist@fc@rank@centers_0"]
    executor.run(paddle.static.default_startup_program())
    before = [scope.read(name).astype(float) for name in names]
    executor.run(feed={"y": np.arange(4)})
    _, *expected = reference.Head(threshold=0.5)(
        before[0], np.arange(4), before[1].reshape(20, 2, 8), np.arange(20)
    )
    for name, start, gradient in zip(names, before, expected, strict=True):
        np.testing.assert_allclose(
            start - scope.read(name), gradient.reshape(start.shape), atol=1e-4 * abs(gradient).max()
        )


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("label", [-1, 50])
def test_a_label_out_of_range_raises_and_moves_nothing(label, kernels):
    model = Bare(kernels=kernels)
    before = model.head.centers()
    with pytest.raises(ValueError, match="every label must be from 0 to 49"):
        model.run([0, 1, label, 3])
    np.testing.assert_array_equal(model.head.centers(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "arcface"}, "loss must be one of ArcFace"),
        ({"sample_ratio": 0}, "sample_ratio must be above 0"),
        ({"sample_ratio": float("nan")}, "sample_ratio must be above 0"),
        ({"classes": 6, "sample_ratio": 0.1}, "raise it to 0.167"),
        ({"classes": 0}, "num_classes must be a whole number"),
        ({"center_update": "eager"}, "center_update must be one of"),
        ({"center_dtype": "bfloat16", "center_update": "dense"}, "needs center_update: lazy or sampled"),
        ({"loss": "Softmax", "margin3": 0.2}, "takes no margin"),
        ({"minimize": {"accumulate_steps": 0}}, "accumulate_steps"),
        ({"classes": 10**10, "dim": 512}, r"need about [\d,.]+ GiB.*center_dtype: bfloat16.*times the hosts"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        Bare(**options)


def test_an_unknown_optimizer_is_named():
    with pytest.raises(UserError, match="not RMSProp"):
        Bare(optimizer=paddle.optimizer.RMSProp(0.1))
