"""What a step on two GPUs copies, waits for and overlaps."""

import numpy as np
import pytest

from plsc import device
from plsc.distributed import job
from plsc.step import buckets
from plsc.training.stopping import GO_ON, STOP
from plsc.trials import record
from plsc.trials.running import cases
from tests.distributed import on_ranks
from tests.gpu.on_stand_in.steps import BATCH, SIDE, batch, kernels, model_of, of_kind, second_step
from tests.head import own_parts


def places(log, kind, name):
    return [place for place, entry in enumerate(log) if entry.kind == kind and entry.name.startswith(name)]


def first_join(log, waiter, awaited, after):
    """Where the stream `waiter` next waits for the stream `awaited`."""
    joins = (place for place, entry in enumerate(log) if entry == ("join", waiter, str(awaited)))
    return next(place for place in joins if place > after)


def test_a_step_of_the_published_recipes_kind(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 16 << 20)
    model = model_of("FresResNet18", backbone_grad_clip=5)
    _, log = second_step(model)
    forward = places(log, "kernel", "conv2d ")
    backward = places(log, "kernel", "conv2d_grad ")
    main = log[forward[0]].stream

    # The only wait is this test's own, for the twelve numbers that say how the step went.
    assert [entry.name.split()[0] for entry in of_kind(log, "wait")] == ["event"] and log[-1].kind == "wait"
    assert [entry.name for entry in of_kind(log, "download")] == ["48"]
    # The learning rate, and then the next step's pixels and labels and the stop signals, on another stream.
    rate, *inputs = of_kind(log, "upload")
    assert [int(entry.name) for entry in (rate, *inputs)] == [4, BATCH * SIDE * SIDE * 3, BATCH * 8, 20]
    assert all(entry.stream != main and log.index(entry) > forward[-1] for entry in inputs)
    assert not of_kind(log, "copy")

    # The labels are exchanged during the first convolutions, and the classes sampled during the later ones.
    exchange = places(log, "collective", "all_gather")[0]
    sampling = next(place for place in places(log, "kernel", "cuda") if log[place].stream != main)
    assert exchange < forward[0] and log[exchange].stream != main != log[sampling].stream
    assert first_join(log, main, log[exchange].stream, exchange) > forward[3]
    assert sampling < forward[-4] and first_join(log, main, log[sampling].stream, sampling) > forward[-1]

    # Buckets leave during the backward pass, which waits for none. The flags ride in one more exchange.
    *sent, flags = places(log, "collective", "all_reduce")
    # There are four of float16 gradients and one of float32. The last of each kind waits for the end.
    assert len(sent) == 5 and sent[-3] < backward[-1] and log[flags].stream == main
    assert {log[place].stream for place in sent} == {log[exchange].stream}
    assert first_join(log, main, log[exchange].stream, sent[0]) > backward[-1]

    # A few launches in all for the batch norms' copies, and for the parameters' clipping and updates.
    assert len(kernels(log, "batch_norm")) == 1 and not kernels(log, "momentum")
    assert len(kernels(log, "assign") + kernels(log, "assign_raw")) < 15
    assert len(kernels(log, "squared_l2_norm")) == len(sent)

    # A signal to one rank reaches both in the same step, at no cost.
    model.start(2, 0, batch(), STOP if job.rank() else GO_ON)
    assert model.outcome().news == STOP
    stopping = device.current().take_log()
    assert [entry.name for entry in stopping[:-1]] == [entry.name for entry in log[:-1]]


def test_gradients_are_exchanged_once_in_twelve_runs(card):
    model = model_of("SmallNet", accumulate_steps=12, optimizer="adamw", center_update="sampled")
    model.batch.put(batch())
    exchanges = []
    for part in range(12):
        card.take_log()
        model.run(0, part, batch())
        exchanges.append(len(places(card.take_log(), "collective", "all_reduce")))
    # Each run sums its flags. The last also sums the two buckets, of float16 and of float32 gradients.
    assert exchanges == [1] * 11 + [3]


def test_one_rank_of_a_host_runs_a_trial_and_both_hear_of_its_failure(monkeypatch, trials):
    ran = []
    monkeypatch.setattr(record.Trial, "_run", lambda _: ran.append(1) or "the card was busy")
    assert record.failure("attention") == "the card was busy"
    assert job.all_gather_json(len(ran)) == [1, 0]


def test_without_side_streams_all_work_is_on_one_stream_with_the_same_loss(card, monkeypatch):
    beside, _ = second_step(model_of("SmallNet"))
    monkeypatch.setattr(card, "side_streams", False)
    outcome, log = second_step(model_of("SmallNet"))
    assert len({entry.stream for entry in of_kind(log, "kernel") + of_kind(log, "collective")}) == 1
    assert outcome == beside and len(of_kind(log, "wait")) == 1


@pytest.mark.parametrize(
    ("kind", "name"), [("graph", "dynamic batch"), ("native", "dynamic batch"), ("native", "replicated")]
)
def test_a_route_agrees_with_float64(kind, name):
    scenario = cases(kind, quick=False)[name]
    np.testing.assert_array_less(scenario.errors(), scenario.tolerance)


@pytest.mark.parametrize(
    "check", [own_parts.margin_that_reads_the_norm, own_parts.magface, own_parts.elasticface]
)
def test_a_margin_keeps_the_fused_cuda_head(check):
    step, _ = check()
    assert "row update" in step.plan.heads[0].native


@pytest.mark.parametrize("primitive", [on_ranks.shuffle, on_ranks.partial_fc_sample])
def test_the_primitives(primitive):
    primitive()
