"""What test_ranks.py runs on each rank: `on_ranks.py NAME...`, of scenarios or of the checks below."""

import shutil
import sys
import tempfile
import time
from unittest.mock import patch

import numpy as np
import pytest

import plsc
from plsc import device, scope
from plsc.distributed import gloo_timeout, job
from plsc.errors import UserError
from plsc.evaluation import embedding, pair_sweep, thresholds
from plsc.evaluation.all_pairs import score_all_pairs
from plsc.step import buckets as step_buckets
from plsc.trials.cases import scenarios
from plsc.trials.scenario import TOLERANCE, Scenario
from tests.evaluation import test_all_pairs
from tests.head import beyond_faces, own_parts

import paddle  # isort: skip
from passes import PassError  # isort: skip


def started():
    executor = paddle.static.Executor(device.current().place)
    executor.run(paddle.static.default_startup_program())
    return executor


def joined(array):
    return np.concatenate(job.all_gather_array(array))


def shuffle():
    x = paddle.static.data("x", [-1, 2])
    x.stop_gradient = False
    shuffled, index = plsc.batch_shuffle(x)
    restored = plsc.batch_unshuffle(shuffled * 2, index)
    assert shuffled.stop_gradient and restored.stop_gradient
    executor = started()
    orders = set()
    own = np.arange(12, dtype="float32").reshape(6, 2) + 12 * job.rank()
    for _ in range(5):
        mixed, undo, back = executor.run(feed={"x": own}, fetch_list=[shuffled, index, restored])
        np.testing.assert_array_equal(back, own * 2)
        np.testing.assert_array_equal(joined(mixed)[undo], joined(own))
        assert job.all_gather_json(undo.tolist()) == [undo.tolist()] * job.world_size()
        orders.add(tuple(undo))
    assert len(orders) == 5
    if job.world_size() > 1:
        with pytest.raises(ValueError, match="same batch size"):
            executor.run(feed={"x": own[: 1 + job.rank()]}, fetch_list=[shuffled, index, restored])
        with pytest.raises(UserError, match=r"same batch size, but they have \[1, 2"):
            plsc.batch_shuffle(paddle.static.data("uneven", [1 + job.rank(), 2]))


def partial_fc_sample():
    weight = paddle.create_parameter([20 + job.rank(), 3], "float32", name="weight")
    results = plsc.distributed_partial_fc_sample(weight, paddle.static.data("y", [2], "int64"), 23)
    executor = started()
    table = joined(scope.read("weight"))
    for labels in ([0, len(table) - 1], [job.rank(), 21 + 3 * job.rank()]):  # the same on all ranks, or not
        mapped, sampled, rows = executor.run(feed={"y": np.array(labels)}, fetch_list=list(results))
        assert joined(sampled)[mapped].tolist() == labels
        assert len(set(joined(sampled))) == 23
        np.testing.assert_array_equal(rows, table[sampled])


def buckets():
    """Gradients of every size, some alone and some together, are each the mean over the ranks."""
    shapes = [[2, 2], [], [3], [50], [1], [4]]
    usual = step_buckets.BUCKET_BYTES
    zero = paddle.nn.initializer.Constant(0)
    weights = [paddle.create_parameter(shape, "float32", default_initializer=zero) for shape in shapes]
    step_buckets.BUCKET_BYTES = 40
    plsc.minimize(paddle.optimizer.SGD(1.0), sum((w * (job.rank() + i)).sum() for i, w in enumerate(weights)))
    step_buckets.BUCKET_BYTES = usual
    started().run()
    for i, (weight, shape) in enumerate(zip(weights, shapes, strict=True)):
        expected = np.full(shape, -i - (job.world_size() - 1) / 2, np.float32)
        np.testing.assert_array_equal(scope.read(weight.name), expected, strict=True)


def own_margins():
    for check in own_parts.MARGINS:
        check()
    own_parts.margin_that_reads_the_norm(model_parallel=False)
    with pytest.raises(UserError, match=r"its own numbers in pd_op\.dropout"):
        own_parts.assert_step_follows(None, loss=lambda cosine, _: paddle.nn.functional.dropout(cosine))


def too_few_classes():
    with pytest.raises(UserError, match="cannot be shared by"):
        Scenario({"num_classes": job.world_size() - 1}).build()
    with pytest.raises(UserError, match="samples none of a rank's 6 classes"):
        Scenario({"num_classes": 6 * job.world_size() + 1, "sample_ratio": 0.1}).build()


def start_values():
    """Rank 0's backbone everywhere, and centres that do not depend on the number of ranks."""
    sharded = Scenario(steps=1)
    whole = Scenario({"model_parallel": False}, steps=1)
    sharded.errors()
    whole.errors()
    np.testing.assert_array_equal(sharded.start[2], whole.start[2])
    for weights in job.all_gather_array(sharded.start[0]):
        np.testing.assert_array_equal(weights, sharded.start[0])


def all_pairs():
    embeddings, labels, ends = test_all_pairs.people(60, 2, ties=True)
    expected, _ = test_all_pairs.plainly(embeddings, labels, test_all_pairs.FARS)
    for at_once in (3000, 10**6):  # With the second, only one rank has work.
        with (
            patch.object(pair_sweep, "SCORES_AT_ONCE", at_once),
            patch.object(thresholds, "ALL_KEPT_BELOW", 2000),
        ):
            found, _ = score_all_pairs(embeddings, ends, test_all_pairs.FARS)
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=0, abs=1e-11)


def top_k():
    beyond_faces.top_k(loss="Softmax", bias=True)
    with paddle.static.scope_guard(paddle.static.Scope()):
        beyond_faces.top_k(model_parallel=False)


def input_tables():
    beyond_faces.input_table(grad_norm_clip=0.5)
    beyond_faces.input_table("Momentum", with_head=False)


def a_late_rank_is_waited_for():
    """To spare the test gloo's 30 seconds, the wait is cut to 0.1 seconds before it is lengthened again.

    This must be a job's last check, because the ranks cannot exchange anything after a timeout.
    """
    short_ms = 100

    def shorten_the_wait():
        job.all_gather_json("ready")
        # `lengthen` changes only the wait that it expects, so this fails unless `init` had lengthened it.
        with patch.multiple(gloo_timeout, _GLOOS_OWN_MS=gloo_timeout.WAIT_MS, WAIT_MS=short_ms):
            assert gloo_timeout.lengthen() == short_ms

    def exchange_with_a_late_rank():
        if job.rank() == 1:
            time.sleep(1.5)
        return job.all_gather_json(job.rank())

    shorten_the_wait()
    with patch.object(gloo_timeout, "_GLOOS_OWN_MS", short_ms):
        gloo_timeout.lengthen()
    assert exchange_with_a_late_rank() == list(range(job.world_size()))

    # The positive control: with the short wait, the same delay ends the exchange.
    shorten_the_wait()
    with pytest.raises(RuntimeError):
        exchange_with_a_late_rank()


def rows_are_gathered_in_pieces():
    rows = np.arange(36.0).reshape(18, 2)
    with patch.object(embedding, "_ROWS_AT_ONCE", 4):
        gathered = embedding.gather_rows([np.split(rows, [5, 5])[job.rank()]])
    np.testing.assert_array_equal(gathered, rows)


def own_shards_only():
    head = plsc.LargeScaleClassifier(120, 4, kernels="graph")
    loss = head(paddle.static.data("x", [2, 4]), paddle.static.data("y", [2], "int64"))
    plsc.minimize(paddle.optimizer.Momentum(0.1, 0.9), loss)
    main = paddle.static.default_main_program()
    folder = job.all_gather_json(tempfile.mkdtemp())
    started()
    paddle.static.save(main, f"{folder[job.rank()]}/model")
    before = head.centers()
    others = f"{job.all_gather_json(folder)[0][job.rank() - 1]}/model"
    with pytest.raises(PassError, match="load its own file"):
        paddle.static.load(main, others)
    np.testing.assert_array_equal(head.centers(), before)
    paddle.static.set_program_state(main, paddle.static.load_program_state(others))
    with pytest.raises(PassError, match="load its own file"):
        head.centers()
    paddle.static.set_program_state(main, paddle.static.load_program_state(f"{folder[job.rank()]}/model"))
    np.testing.assert_array_equal(head.centers(), before)
    shutil.rmtree(job.all_gather_json(folder)[0][job.rank()])


if __name__ == "__main__":
    plsc.init()
    for name in sys.argv[1:]:
        kernels, _, scenario = name.partition(": ")
        guard = paddle.static.program_guard(paddle.static.Program(), paddle.static.Program())
        with guard, paddle.static.scope_guard(paddle.static.Scope()):
            if scenario:
                np.testing.assert_array_less(scenarios(kernels)[scenario].errors(), TOLERANCE, err_msg=name)
            else:
                globals()[name]()
        print("passed", name, flush=True)
