"""bfloat16 centres, the store, and the memory estimate."""

import numpy as np
import paddle
import pytest

from passes import ir
from plsc import device
from plsc.errors import UserError
from plsc.trials.scenario import Scenario
from tests.head.bare import Bare

pytestmark = pytest.mark.usefixtures("fresh_program")
ROUTES = [("graph", {}), ("native", {}), ("native", {"grad_norm_clip": 1e9})]


@pytest.mark.parametrize(("kernels", "minimize"), ROUTES)
def test_bfloat16_training_follows_float64(kernels, minimize):
    options = {"kernels": kernels, "center_dtype": "bfloat16", "loss": "CosFace", "scale": 8}
    runs = [Scenario(options, minimize, lr=1e-3) for _ in range(2)]
    np.testing.assert_array_less(runs[0].errors(), 0.03)  # a few roundings to 8 bits
    runs[1].errors()
    np.testing.assert_array_equal(runs[0].actual[2], runs[1].actual[2])


@pytest.mark.parametrize(("kernels", "minimize"), ROUTES)
def test_steps_far_below_the_resolution_are_kept_on_average(kernels, minimize):
    # The loss is scaled to nothing, which leaves decay: 1e-4 of a weight a step, at a resolution of 4e-3.
    optimizer = paddle.optimizer.Momentum(0.1, 0.0, weight_decay=1e-3)
    options = {"loss": "Softmax", "scale": 1e-12, "center_dtype": "bfloat16", "sample_ratio": 1.0}
    model = Bare(300, 64, optimizer=optimizer, minimize=minimize, kernels=kernels, **options)
    before = model.head.centers()
    for _ in range(100):
        model.run([0, 1, 2, 3])
    ratios = model.head.centers() / before
    assert ratios.mean() == pytest.approx((1 - 1e-4) ** 100, abs=3e-4)
    assert model.head.store.read(0, 1)["centers"].dtype.name == "bfloat16"


@pytest.mark.parametrize("kernels", ["graph", "native"])
def test_no_momentum_table_without_momentum(kernels):
    model = Bare(kernels=kernels, center_momentum=0)
    assert set(model.head.store.specs()) == {"centers", "last_step"}
    made = ir.stores(paddle.static.default_startup_program())
    assert [name for name in made if "velocity" in name] == ["features_velocity_0"]


def test_assigned_rows_are_current_whenever_they_are_written():
    model = Bare()
    for _ in range(5):
        model.run([0, 1, 2, 3])
    store = model.head.store
    before = store.current(0, 50)
    ones = np.ones((10, 1, 8), "float32")
    store.assign(20, {"centers": ones})
    before["centers"][20:30] = ones
    for name, table in store.current(0, 50).items():
        np.testing.assert_array_equal(table, before[name])


@pytest.mark.parametrize(
    ("gib", "remedy"),
    [(3, "with center_dtype: bfloat16 "), (1.5, "with center_dtype: bfloat16 and center_momentum: 0 ")],
)
def test_a_refusal_says_what_would_fit(gib, remedy, monkeypatch):
    monkeypatch.setattr(device.current(), "free_bytes", lambda: int(gib * 2**30))
    with pytest.raises(UserError, match=f"1,000,000 classes need about 3.8 GiB.*would fit {remedy}"):
        Bare(1_000_000, 512)
