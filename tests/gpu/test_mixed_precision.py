"""The mixed-precision route, run with the one backbone that the CPU wheel accepts: a bfloat16 linear one."""

from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle.base import core

from plsc.check.cases import low_precision_scenarios
from tests.gpu.programs import ops_of


@pytest.mark.skipif(not core.supports_bfloat16(), reason="this processor has no bfloat16 matrix product")
@pytest.mark.parametrize("kernels", ["graph", "native"])
def test_a_bfloat16_backbone_follows_float32_and_float64(kernels):
    mixed = low_precision_scenarios(kernels)["bfloat16 backbone"]
    full = replace(mixed, amp_dtype=None)
    np.testing.assert_array_less(mixed.errors(), mixed.tolerance)
    full.errors()
    assert ops_of(mixed.main, "matmul")[0].result(0).dtype == paddle.bfloat16
    for rough, exact, start in zip(mixed.actual, full.actual, full.start, strict=True):
        assert rough.dtype == np.float32
        assert 0 < abs(rough - exact).max() < mixed.tolerance * abs(exact - start).max()
