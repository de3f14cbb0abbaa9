import os
import signal
import subprocess
import sys
from itertools import islice

import numpy as np
import psutil
import pytest

from plsc.data import (
    Augmentation,
    GeneratedIdentities,
    Loader,
    WorkerError,
    hashing,
    open_dataset,
    preprocess,
)
from plsc.data.loading.order import ClassGroups, Visits
from plsc.errors import UserError
from tests.data.samples import encode, noise, write_rec, write_tree
from tests.launching import environment, is_alive
from tests.training.runs import wait_until

EVERYTHING = Augmentation(True, 0.2, 0.2, 0.5, 10, 0.1, 10, 0.1, 255, 0.05, 0.5)


def take(dataset, count, batch_size=4, start=(), **options):
    with Loader(dataset, batch_size, **{"image_size": 8, "augmentation": EVERYTHING, **options}) as loader:
        return list(islice(loader.batches(*start), count))


def assert_same(batches, others):
    for batch, other in zip(batches, others, strict=True):
        np.testing.assert_equal(vars(batch), vars(other))


def workers_of(loader):
    return [psutil.Process(process.pid) for process, _ in loader._pool._workers]


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1024, 1025, 99991])
def test_shuffle_is_a_permutation(size):
    assert np.sort(hashing.shuffled(hashing.stream(size), np.arange(size), size)).tolist() == list(
        range(size)
    )


def test_shuffle_is_even_and_parts_neighbours():
    orders = np.array([hashing.shuffled(hashing.stream(seed), np.arange(10), 10) for seed in range(500)])
    counts = (orders[:, :, None] == np.arange(10)).sum(axis=0)
    assert ((counts - 50) ** 2 / 50).sum() < 140  # Chi-square on 81 degrees of freedom.
    large = hashing.shuffled(hashing.stream(0), np.arange(10000), 2**40) / 2**40
    assert abs(large.mean() - 0.5) < 0.01 and abs(np.corrcoef(large[1:], large[:-1])[0, 1]) < 0.04


def test_images_come_with_their_labels(tmp_path):
    dataset = open_dataset(write_tree(tmp_path))
    for batch in take(dataset, 12, augmentation=Augmentation(random_mirror=False)):
        expected = preprocess(np.stack([noise(index) for index in batch.indices]))
        np.testing.assert_array_equal(batch.images, expected, strict=True)
        np.testing.assert_array_equal(batch.labels, batch.indices // 5, strict=True)


def test_ranks_share_out_one_global_batch_and_epochs_differ():
    dataset = GeneratedIdentities(10, 5)
    alone = take(dataset, 8, 12)
    ranks = [take(dataset, 8, 4, rank=rank, world_size=3) for rank in range(3)]
    for whole, *shares in zip(alone, *ranks, strict=True):
        np.testing.assert_array_equal(whole.images, np.concatenate([share.images for share in shares]))
        assert {(share.epoch, share.next_position) for share in shares} == {
            (whole.epoch, whole.next_position)
        }
    assert [batch.epoch for batch in alone] == [0] * 4 + [1] * 4
    first, second = np.array([batch.indices for batch in alone]).reshape(2, 48)
    assert len(set(first)) == len(set(second)) == 48 and (first == second).mean() < 0.2
    assert (take(dataset, 1, 12, seed=1)[0].indices != alone[0].indices).any()


def test_resume_with_another_batch_size_finishes_the_epoch():
    dataset = GeneratedIdentities(10, 5)
    before = take(dataset, 2, 11)
    after = take(dataset, 5, 7, start=(before[-1].epoch, before[-1].next_position))
    assert sorted(np.concatenate([batch.indices for batch in before + after[:4]])) == list(range(50))
    assert (after[4].epoch, after[4].next_position) == (1, 7)


def test_batches_do_not_depend_on_workers_caches_or_the_start(tmp_path, cached_indexes, monkeypatch):
    jpegs = [(key, key % 3, encode(noise(key, 8 + key % 2), "JPEG")) for key in range(10)]
    tree = write_tree(tmp_path / "tree")
    (tree / "person01/02.png").write_bytes(b"broken")
    dataset = open_dataset([write_rec(tmp_path / "rec", jpegs), tree])
    expected = take(dataset, 20)
    with Loader(dataset, 4, image_size=8, augmentation=EVERYTHING, num_workers=2) as loader:
        earlier = loader.batches()
        assert_same(list(islice(earlier, 20)), expected)
        for done in (3, 7):
            resumed = loader.batches(expected[done - 1].epoch, expected[done - 1].next_position)
            assert_same(islice(resumed, 20 - done), expected[done:])
        assert next(earlier, None) is None
    monkeypatch.setattr("plsc.data.loading.loader.DECODED_CACHE_BYTES", 0)
    assert_same(take(dataset, 20), expected)


def test_broken_image_is_named_once_and_replaced(tmp_path, caplog):
    records = [(key, key, encode(noise(key, 32), "JPEG")) for key in range(24)]
    whole = open_dataset(write_rec(tmp_path / "whole", records))
    records[13] = (13, 13, records[13][2][:700])
    damaged = open_dataset(write_rec(tmp_path / "damaged", records))
    options = {"image_size": 32, "augmentation": Augmentation(random_mirror=False)}
    with Loader(damaged, 4, **options) as loader:
        for batch, intended in zip(loader.batches(), take(whole, 18, **options), strict=False):
            assert ((batch.labels == intended.labels) == (intended.labels != 13)).all()
            np.testing.assert_array_equal(batch.images, preprocess(whole.images.load(batch.labels, 32)))
    assert len(caplog.records) == 1 and "train.rec key 13: damaged image" in caplog.text
    with pytest.raises(UserError, match=r"key 13: .*max_broken_share \(0\)"):
        take(damaged, 6, max_broken_share=0)


def test_too_many_broken_images_stop_the_run(tmp_path):
    records = [(key, 0, encode(noise(key)) if key % 2 else b"broken") for key in range(40)]
    dataset = open_dataset(write_rec(tmp_path / "half", records))
    with pytest.raises(UserError, match="11 broken among"):
        take(dataset, 10)
    assert len(take(dataset, 10, max_broken_share=0.6)) == 10
    with pytest.raises(UserError, match=r"in a row are broken, such as .*key"):
        take(open_dataset(write_rec(tmp_path / "all", records[::2])), 1, num_workers=1)


def test_batch_larger_than_the_set():
    with pytest.raises(UserError, match="takes 8 images a step, but the data has only 6"):
        Loader(GeneratedIdentities(2, 3), 4, world_size=2)


@pytest.mark.system
def test_workers_ignore_stop_signals_and_a_dead_or_stalled_one_is_an_error(monkeypatch):
    with Loader(GeneratedIdentities(10), 4, image_size=8, num_workers=1) as loader:
        (worker,) = workers_of(loader)
        batches = loader.batches()
        for _ in range(2):  # While it starts, and while it works.
            worker.send_signal(signal.SIGINT)
            worker.send_signal(signal.SIGTERM)
            assert len(list(islice(batches, 10))) == 10
        monkeypatch.setattr("plsc.data.loading.workers.STALL_SECONDS", 0.1)
        worker.suspend()
        with pytest.raises(WorkerError, match=f"{worker.pid} made no batch"):
            list(islice(batches, 10))
        monkeypatch.undo()
        worker.kill()
        with pytest.raises(WorkerError, match=f"{worker.pid} was killed"):
            next(loader.batches())


def test_closing_or_dropping_a_loader_ends_its_workers():
    closed, dropped = (Loader(GeneratedIdentities(10), 4, num_workers=1) for _ in range(2))
    workers = workers_of(closed) + workers_of(dropped)
    closed.close()
    del dropped
    assert not any(worker.is_running() for worker in workers)


RANK = """
import os, time
from plsc.data import GeneratedIdentities, Loader
loader = Loader(GeneratedIdentities(10), 4, image_size=8, num_workers=1)
next(loader.batches())
if os.fork():  # The fork keeps the worker's connection open after the rank has gone.
    print(loader._pool._workers[0][0].pid, flush=True)
time.sleep(60)
"""


@pytest.mark.system
def test_workers_do_not_outlive_a_killed_rank():
    command = [sys.executable, "-c", RANK]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(), start_new_session=True) as rank:
        try:
            worker = psutil.Process(int(rank.stdout.readline()))
            rank.kill()
            wait_until(lambda: not is_alive(worker), 10)
        finally:
            os.killpg(rank.pid, signal.SIGKILL)


def test_a_class_comes_in_consecutive_steps_on_any_number_of_ranks():
    data = GeneratedIdentities(18, images_per_class=4)
    visits = Visits(length=4, width=6)
    batches = take(data, 24, 6, order=visits)
    labels = np.array([batch.labels for batch in batches]).reshape(2, 3, 4, 6)
    assert (labels == labels[:, :, :1]).all() and (labels[0] != labels[1]).any()
    assert sorted(np.concatenate([batch.indices for batch in batches[:12]])) == list(range(72))
    halves = [take(data, 24, 3, order=visits, rank=rank, world_size=2) for rank in range(2)]
    for whole, *parts in zip(batches, *halves, strict=True):
        np.testing.assert_array_equal(whole.images, np.concatenate([part.images for part in parts]))


@pytest.mark.parametrize(("size", "length", "width"), [(100, 4, 7), (99, 3, 50), (101, 4, 8), (3, 8, 2)])
def test_visits_leave_out_less_than_one_run(size, length, width):
    indices = Visits(length, width).indices(hashing.stream(0), np.arange(size), size)
    assert 0 <= indices.min() <= indices.max() < size and len(set(indices)) >= size - -size % length


@pytest.mark.parametrize("sizes", [[8] * 12, [1, 2, 3, 5, 200, 4, 4, 9, 30], [4] * 4])
def test_class_groups_give_each_batch_so_many_images_of_each_of_its_classes(sizes):
    ends = np.cumsum(sizes)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    positions = np.arange(ends[-1] // 16 * 16)
    epochs = [
        ClassGroups(ends, 4, 16, 1).indices(hashing.stream(epoch), positions, ends[-1]) for epoch in range(30)
    ]
    for batch in np.reshape(epochs, (-1, 16)):
        classes, counts = np.unique(labels[batch], return_counts=True)
        assert set(counts) == {4} and len(set(batch)) == sum(min(sizes[each], 4) for each in classes)
    assert len(np.unique(epochs)) == ends[-1] and not np.array_equal(*epochs[:2])
    if len(set(sizes)) == 1:
        assert sorted(epochs[0]) == list(positions)
    assert np.array_equal(
        ClassGroups(ends, 4, 8, 2).indices(hashing.stream(0), positions, ends[-1]), epochs[0]
    )
