"""Losses and updates, on one rank, against float64 NumPy."""

import numpy as np
import pytest

import plsc
from passes.lazy import history
from plsc import device
from plsc.kernels.head import reference
from plsc.trials.cases import low_precision_scenarios, scenarios
from plsc.trials.scenario import TOLERANCE, Scenario

KERNELS = ["graph", "native"]


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", scenarios("graph"))
def test_training_equals_float64(name, kernels):
    np.testing.assert_array_less(scenarios(kernels)[name].errors(), TOLERANCE)


@pytest.mark.system
@pytest.mark.parametrize(
    ("update", "kernels"),
    [("dense", "graph"), ("sparse_momentum", "graph"), ("lazy", "graph"), ("lazy", "native")],
)
def test_updates_agree_over_hundreds_of_steps(update, kernels, monkeypatch):
    monkeypatch.setattr(history, "SWEEP_PERIOD", 16)  # the ring turns many times, and rows outlive it
    options = {"center_update": update, "kernels": kernels, "sample_ratio": 0.01, "num_classes": 1500}
    scenario = Scenario(
        {**options, "loss": "CosFace", "scale": 8},
        optimizer="nesterov",
        steps=400,
        lr=1e-4,
        decay=1.0,
        poisoned=(0, 17, 18, 200, 399),
    )
    np.testing.assert_array_less(scenario.errors(), TOLERANCE)


@pytest.mark.system
@pytest.mark.parametrize(
    ("optimizer", "lr", "kernels"),
    [("adamw", 3e-4, "graph"), ("adamw", 3e-4, "native"), ("adagrad", 3e-3, "native")],
)
def test_adaptive_updates_equal_the_dense_ones_over_hundreds_of_steps(optimizer, lr, kernels, monkeypatch):
    monkeypatch.setattr(history, "SWEEP_PERIOD", 64)
    options = {"kernels": kernels, "sample_ratio": 0.02, "num_classes": 1500, "embedding_size": 37}
    scenario = Scenario(
        {**options, "loss": "CosFace", "scale": 8},
        optimizer=optimizer,
        steps=300,
        lr=lr,
        poisoned=(0, 17, 18, 299),
    )
    np.testing.assert_array_less(scenario.errors(), 1e-4)
    assert scenario.step.plan.heads[0].update == "lazy"


@pytest.mark.parametrize("kernels", KERNELS)
def test_loss_scale_changes_nothing(kernels):
    runs = [Scenario({"kernels": kernels}, {"loss_scaling": plsc.LossScaling(scale)}) for scale in (1, 1024)]
    for run in runs:
        run.errors()
    assert [run.scales[-1] for run in runs] == [1, 1024]
    for unscaled, scaled in zip(runs[0].actual, runs[1].actual, strict=True):
        np.testing.assert_array_equal(unscaled, scaled)


def test_loss_scale_stays_between_its_floor_and_its_ceiling():
    scaling = plsc.LossScaling(4, 8, incr_every_n_steps=2)
    scenario = Scenario({}, {"loss_scaling": scaling}, steps=12, poisoned=(5, 6, 7, 8, 9))
    scenario.errors()
    assert scenario.scales == [4, 4, 8, 8, 8, 8, 4, 2, 1, 1, 1, 1]


@pytest.mark.parametrize("cache_bytes", [0, 60_000])
def test_cosines_beyond_the_budget_are_computed_again(cache_bytes, monkeypatch):
    options = {"kernels": "native", "num_classes": 1000, "sample_ratio": 0.5, "embedding_size": 70}
    kept = Scenario(options)
    recomputed = Scenario(options)
    np.testing.assert_array_less(kept.errors(), TOLERANCE)
    monkeypatch.setattr(device.current(), "cosine_cache_bytes", cache_bytes)
    recomputed.errors()
    np.testing.assert_array_equal(kept.actual[2], recomputed.actual[2])


@pytest.mark.parametrize("options", [{}, {"center_update": "dense"}, {"center_dtype": "bfloat16"}])
def test_bfloat16_products_train_within_their_rounding(options, monkeypatch):
    plsc.init()
    # Without the instruction, the kernels spell its arithmetic out.
    monkeypatch.setattr(device.current(), "has_bfloat16_products", True)
    scenario = low_precision_scenarios("native")["bfloat16 products"]
    scenario.head |= options
    assert TOLERANCE < max(scenario.errors()) < scenario.tolerance


@pytest.mark.parametrize(
    "head",
    [
        reference.Head(1, 0.5, 0, 8),
        reference.Head(1, 0, 0.35, 8),
        reference.Head(1.35, 0, 0, 8),
        reference.Head(2.5, 0.9, 0.1, 8),  # past pi
        reference.Head(1, 0.5, 0, 8, threshold=0.3),
        reference.Head(1, 0, 0, 1, normalize=False),
    ],
)
def test_the_reference_has_its_true_gradients(head):
    random = np.random.default_rng(0)
    arguments = [random.normal(size=(6, 4)), np.array([0, 2, 2, 5, 6, 8]), random.normal(size=(9, 2, 4))]
    sample = np.array([0, 2, 5, 6, 8, 1, 7])
    _, *gradients = head(*arguments, sample)
    for array, gradient in zip(arguments[::2], gradients, strict=True):
        for place in np.ndindex(array.shape):
            losses = []
            for nudge in (1e-6, -2e-6):
                array[place] += nudge
                losses.append(head(*arguments, sample)[0])
            array[place] += 1e-6
            assert (losses[0] - losses[1]) / 2e-6 == pytest.approx(gradient[place], abs=1e-6)


@pytest.mark.parametrize(("m1", "m2"), [(1, 0.5), (1.35, 0), (4, 0.3)])
def test_the_margin_is_monotonic(m1, m2):
    values, slopes = reference.target_cosine(np.linspace(-1, 1, 2001), m1, m2, 0)
    assert (np.diff(values) > 0).all()
    assert np.isfinite(slopes).all()
