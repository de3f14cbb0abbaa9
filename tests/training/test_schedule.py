import math

import pytest

from plsc.checkpoint.manifest import Progress
from plsc.errors import UserError
from plsc.settings import Settings
from plsc.training.schedule import Schedule


def schedule(ranks=2, start=None, **settings):
    return Schedule(Settings(batch_size=128, **settings), ranks, 26000, start or Progress())


def test_warm_up_and_steps_follow_arcface_paddle():
    rates = schedule(lr=0.1, warmup_num=4, decay_boundaries=[6, 8], train_num=10).rate
    expected = [0, 0.0125, 0.025, 0.0375, 0.05, 0.05, 0.005, 0.005, 0.0005, 0.0005]
    assert [rates(step) for step in range(10)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "quarter_way"), [("polynomial", 0.75**2), ("cosine", (1 + math.sqrt(0.5)) / 2)]
)
def test_smooth_decays_run_from_the_warm_up_to_the_end(kind, quarter_way):
    rates = schedule(lr=2, lr_schedule=kind, warmup_num=10, train_num=110).rate
    assert [rates(step) for step in (5, 10, 35, 110)] == pytest.approx([0.5, 1, quarter_way, 0])


def test_epochs_drop_the_last_partial_batch_and_accumulation_makes_larger_steps():
    plain = schedule(train_unit="epoch", train_num=3, warmup_num=0.5)
    assert (plain.last_step, plain.warmup_end) == (303, 50)
    accumulated = schedule(train_unit="epoch", train_num=4, accumulate_steps=4)
    assert (accumulated.last_step, accumulated.base_rate) == (101, 4 * plain.base_rate)
    assert accumulated.warmup_end == 1000


def test_other_ranks_finish_the_same_epochs():
    epochs = {"train_unit": "epoch", "train_num": 4, "warmup_num": 0, "lr_schedule": "polynomial"}
    start = Progress(step=151, epoch=1, images_in_epoch=50 * 256)
    same = schedule(2, start, **epochs)
    halved = schedule(1, start, **epochs)
    assert same.last_step == schedule(**epochs).last_step == 404
    assert halved.last_step == 151 + (26000 - 50 * 256) // 128 + 2 * 203
    assert halved.rate(151) == pytest.approx(same.rate(151) / 2, rel=0.01)


def test_a_run_of_no_steps_is_refused():
    with pytest.raises(UserError, match="train_num"):
        schedule(train_unit="epoch", train_num=0.001)
