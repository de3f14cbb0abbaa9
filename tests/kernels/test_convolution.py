"""The convolution against float64, on random windows and on one to three threads."""

from dataclasses import replace

import numpy as np
import pytest

from plsc.kernels.convolution.reference import Convolution
from tests.kernels.cases import ALLOWED_ON_CPU, each_case, each_target, largest_error, normal
from tests.kernels.standalone.library import OperatorError

# The least and the most groups, channels of a group, and filters of a group.
KINDS = {
    "many channels": ((1, 1, 1), (1, 140, 20)),
    "many filters": ((1, 1, 1), (1, 20, 140)),
    "groups": ((2, 1, 1), (3, 9, 9)),
    "depthwise": ((1, 1, 1), (140, 1, 1)),
}
CASES = {f"{kind} {seed}": (kind, seed) for kind in KINDS for seed in range(24)}


def random_axis(random):
    while True:
        axis = random.integers((1, 1, 1, 1, 0, 0), (9, 3, 3, 2, 2, 2), endpoint=True).tolist()
        size, kernel, _, dilation, before, after = axis
        if before + size + after > dilation * (kernel - 1):
            return axis


def problem_of(kind, seed):
    random = np.random.default_rng([list(KINDS).index(kind), seed])
    groups, channels, filters = random.integers(*KINDS[kind], endpoint=True).tolist()
    size, kernel, strides, dilations, before, after = zip(
        random_axis(random), random_axis(random), strict=True
    )
    images = normal(random, (seed % 8, groups * channels, *size))
    weights = normal(random, (groups * filters, channels, *kernel))
    exact = Convolution(
        images, weights, strides, (before[0], after[0], before[1], after[1]), dilations, groups
    )
    if seed % 2:
        exact = replace(exact, bias=normal(random, (groups * filters,)))
    if seed % 5 < 3:
        exact = replace(exact, relu=True, ceiling=(6.0, 0.5, np.inf)[seed % 5])
    return exact, normal(random, exact.forward()["output"].shape)


def run(library, exact, by_output, for_input=True, for_filter=True):
    put = library.memory.put
    given = {**vars(exact), "input": put(exact.input), "filter": put(exact.filter)}
    if exact.bias is not None:
        given["bias"] = put(exact.bias)
    results = library.call("conv", **given)
    gradients = library.call(
        "conv_backward",
        **given,
        **results,
        by_output=put(by_output),
        for_input=for_input,
        for_filter=for_filter,
    )
    return results | gradients


@each_case("convolution", CASES)
def test_a_convolution_equals_float64_and_so_does_each_gradient_alone(library, case, within):
    kind, seed = case
    library.threads = 1 + seed % 3
    exact, by_output = problem_of(kind, seed)
    ours = run(library, exact, by_output)
    for name, expected in (exact.forward() | exact.backward(by_output)).items():
        within(name, largest_error(ours[name], expected), ALLOWED_ON_CPU)
    assert np.array_equal(run(library, exact, by_output, for_filter=False)["by_input"], ours["by_input"])
    assert np.array_equal(run(library, exact, by_output, for_input=False)["by_filter"], ours["by_filter"])


@each_target("convolution")
def test_wrong_shapes_are_refused(library):
    exact = Convolution(np.ones((2, 4, 5, 5)), np.ones((6, 4, 3, 3)), (1, 1), (0, 0, 0, 0), (1, 1), 1)
    by_output = np.ones((2, 6, 3, 3))
    with pytest.raises(OperatorError, match="takes 4 channels, got 3"):
        run(library, replace(exact, input=exact.input[:, 1:]), by_output)
    with pytest.raises(OperatorError, match="an input of 2x5 is smaller"):
        run(library, replace(exact, input=exact.input[:, :, 3:]), by_output)
    with pytest.raises(OperatorError, match="gradient's shape is not"):
        run(library, exact, by_output[1:])
    with pytest.raises(OperatorError, match="bias should be 6 numbers"):
        run(library, replace(exact, bias=np.ones(5)), by_output)


@each_target("convolution")
def test_a_relu_does_not_hide_a_nan(library):
    images = np.array([np.nan, -1, 3, 7]).reshape(1, 1, 1, 4)
    exact = Convolution(
        images, np.ones((1, 1, 1, 1)), (1, 1), (0, 0, 0, 0), (1, 1), 1, relu=True, ceiling=6.0
    )
    np.testing.assert_array_equal(run(library, exact, images)["output"].ravel(), [np.nan, 0, 3, 6])
