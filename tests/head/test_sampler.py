import numpy as np
import paddle
import pytest

import passes
import plsc
from plsc import scope
from plsc.errors import UserError
from plsc.kernels.head import reference

pytestmark = pytest.mark.usefixtures("fresh_program")


def sampling(classes, num_sample, batch, width=2):
    weight = paddle.create_parameter([classes, width], "float32", name="weight")
    return plsc.distributed_partial_fc_sample(weight, paddle.static.data("y", [batch], "int64"), num_sample)


def started():
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    return executor


@pytest.mark.parametrize("with_passes", [False, True])
def test_partial_fc_sample_has_oneflow_s_meaning(with_passes):
    results = sampling(50_000, 5000, 512, width=128)
    assert [result.shape for result in results] == [[512], [5000], [5000, 128]]
    paddle.optimizer.Momentum(1.0, 0.9).minimize(results[2].sum())
    main = paddle.static.default_main_program()
    if with_passes:
        passes.optimize_table(main, "weight", paddle.static.default_startup_program())
    executor = started()
    labels = np.random.default_rng(0).integers(50_000, size=512)
    before = scope.read("weight")
    mapped, sampled, rows = executor.run(feed={"y": labels}, fetch_list=list(results))
    passes.catch_up(main)
    np.testing.assert_array_equal(sampled[mapped], labels)
    np.testing.assert_array_equal(rows, before[sampled])
    np.testing.assert_array_equal(sampled, reference.sample(labels, 50_000, 0.1, 0, 0, 1))
    before[sampled] -= 1
    np.testing.assert_array_equal(scope.read("weight"), before)


@pytest.mark.parametrize(("classes", "num_sample"), [(10, 4), (37, 9)])
def test_negatives_are_uniform_singly_and_in_pairs(classes, num_sample):
    labels = np.array([3, 3])
    runs = 3000
    # The program draws what the reference draws, and the reference is much the faster.
    samples = [reference.sample(labels, classes, num_sample / classes, 0, step, 1) for step in range(runs)]
    sampled = sampling(classes, num_sample, 2)[1]
    executor = started()
    for sample in samples[:300]:
        np.testing.assert_array_equal(executor.run(feed={"y": labels}, fetch_list=[sampled])[0], sample)
    drawn = np.array([np.bincount(sample, minlength=classes) for sample in samples])
    assert drawn.max() == 1 and (drawn.sum(1) == num_sample).all() and drawn[:, 3].all()
    negatives = np.delete(drawn, 3, axis=1)
    single = (num_sample - 1) / (classes - 1)
    expected = np.where(np.eye(classes - 1), single, single * (num_sample - 2) / (classes - 2))
    deviations = (negatives.T @ negatives / runs - expected) / np.sqrt(expected * (1 - expected) / runs)
    assert np.abs(deviations).max() < 4.5


def test_all_positives_stay_above_the_quota():
    results = sampling(100, 3, -1)
    executor = started()
    for labels, length in (([9, 4, 9, 70, 1, 99], 5), ([8], 3)):
        mapped, sampled, _ = executor.run(feed={"y": np.array(labels)}, fetch_list=list(results))
        assert sampled[mapped].tolist() == labels and len(set(sampled)) == len(sampled) == length


def test_labels_beyond_float32_are_exact():
    results = sampling(2**24 + 9, 8, 3, width=1)
    labels = np.array([2**24 + 1, 2**24 + 3, 65_505])
    mapped, sampled = started().run(feed={"y": labels}, fetch_list=list(results[:2]))
    np.testing.assert_array_equal(sampled[mapped], labels)


@pytest.mark.parametrize("num_sample", [0, -5, 11])
def test_an_impossible_sample_is_refused(num_sample):
    with pytest.raises(UserError, match="num_sample"):
        sampling(10, num_sample, 2)
