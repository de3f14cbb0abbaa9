"""A user's margin and sampler."""

import numpy as np
import paddle
import pytest

from passes import ir
from plsc import scope
from plsc.errors import UserError
from plsc.kernels.head import reference
from tests.docs.pages import blocks
from tests.head import own_parts
from tests.head.bare import Bare

KERNELS = ["graph", "native"]
ALL_PARTS = {"initial values", "sampler", "softmax", "row update"}
pytestmark = pytest.mark.usefixtures("fresh_program")


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("check", own_parts.MARGINS)
def test_a_margin_follows_finite_differences_and_keeps_the_fused_kernels(check, kernels):
    step, _ = check(kernels=kernels)
    assert step.plan.heads[0].native == (ALL_PARTS if kernels == "native" else set())


def trained(**options):
    programs = paddle.static.program_guard(paddle.static.Program(), paddle.static.Program())
    with programs, paddle.utils.unique_name.guard():
        paddle.seed(0)
        model = Bare(sample_ratio=0.5, scale=8, **options)
        return (
            [model.run([step, 9, 9, 30]) for step in range(5)],
            scope.read("features"),
            model.head.centers(),
        )


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("preset", "function"),
    [
        ("CosFace", lambda cosine, norm: cosine - 0.35),
        ("ArcFace", lambda cosine, norm: paddle.cos(paddle.acos(cosine) + 0.5)),
    ],
)
def test_a_margin_equals_the_preset_that_it_spells_out(preset, function, kernels):
    for own, usual in zip(
        trained(loss=function, kernels=kernels), trained(loss=preset, kernels=kernels), strict=True
    ):
        np.testing.assert_allclose(own, usual, atol=2e-5 * np.abs(usual).max())


def test_an_angle_stays_finite_for_a_feature_on_its_centre():
    model = Bare(loss=lambda cosine, norm: paddle.cos(paddle.acos(cosine) + 0.5))
    scope.write("features", model.head.centers()[:4] * np.float32([[1], [-1], [3], [100]]))
    assert np.isfinite(model.run(np.arange(4)))


def test_a_margin_that_does_not_read_the_norm_costs_no_op_for_it():
    Bare(loss=lambda cosine, norm: cosine - 0.35)
    ops = paddle.static.default_main_program().global_block().ops
    assert not [op for op in ops if ir.kind(op) == "divide" and ir.producer(op.operand_source(1)) == "rsqrt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda cosine, norm: cosine.mean()}, r"one number for each image, \[4\].* not \[\]"),
        ({"loss": lambda cosine, norm: 0.3}, "not float"),
        ({"loss": lambda cosine, norm: norm * 0.1}, "no gradient to the cosine"),
        ({"loss": lambda cosine, norm: cosine.detach()}, "no gradient to the cosine"),
        ({"loss": own_parts.by_norm, "margin2": 0.5}, "belong to the presets"),
        ({"loss": "no_such_module:margin"}, "loss no_such_module:margin cannot be imported"),
        ({"loss": "math:pi"}, "loss math:pi is not a function"),
        ({"loss": lambda cosine: cosine}, r"must take \(cosine, norm\)"),
        ({"sampler": own_parts.neighbours, "sample_ratio": 1}, "nothing to choose"),
        ({"sampler": lambda labels, *_: labels.astype("float32")}, "must return class numbers"),
    ],
)
def test_a_part_that_cannot_work_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        Bare(**options)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("ratio", "sample"), [(0.1, [0, 5, 6, 49, 1]), (0.5, [0, 5, 6, 49, 1, 7, 4, 48])])
def test_a_samplers_offers_follow_the_positives_without_repeats(ratio, sample, kernels):
    optimizer = paddle.optimizer.SGD(0.01)
    labels = np.array([0, 5, 6, 49])
    model = Bare(
        sampler="tests.head.own_parts:neighbours", sample_ratio=ratio, kernels=kernels, optimizer=optimizer
    )
    before = model.head.centers()
    features = scope.read("features").astype(float)
    loss, _, by_centers = reference.Head()(features, labels, before[:, None].astype(float), np.array(sample))
    assert model.run(labels) == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(before - model.head.centers(), 0.01 * by_centers[:, 0], atol=1e-4)
    assert ("row update" in model.step.plan.heads[0].native) == (kernels == "native")


def test_the_margin_and_the_sampler_in_the_docs_train():
    names = {"paddle": paddle}
    for _, example in blocks("docs/guides/training-loop.md", "python"):
        if example.startswith("def "):
            exec(example, names)
    assert np.isfinite(trained(loss=names["gentle"], sampler=names["neighbours"])[0]).all()
