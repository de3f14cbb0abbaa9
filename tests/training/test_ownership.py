"""Runs and models in one process: from several threads, one after another, and across a fork."""

import json
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import psutil
import pytest

import plsc
from passes import ir
from tests.launching import ROOT
from tests.people import command, picture, pixel_model
from tests.training import runs
from tests.training.runs import tensor_files

pytestmark = pytest.mark.system

TINY = {**runs.TINY, "dropout": 0.3, "kernels": "graph", "log_interval_step": 1}
IMAGES = [picture(person) for person in range(4)]


class Enough(Exception):
    pass


class Client:
    """What one thread of a service does. All clients edit one gallery, each under its own names."""

    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        self.settings = {**TINY, "seed": seed, "output": folder / f"run{seed}", "resume": True}
        self.file = folder / "gallery.npz"
        self.gallery = plsc.Gallery.load(self.file, plsc.load(folder / "Identity4.onnx"), missing_ok=True)
        self.prefix = f"{seed}-"
        self.steps = 0
        self.names = []

    def train(self):
        self.steps += self.random.randint(1, 8)
        return tensor_files(plsc.train(**self.settings | {"train_num": self.steps}).last)

    def stop(self):
        self.steps += self.random.randint(1, 8)

        def stop_there(record):
            if record["step"] == self.steps:
                raise Enough

        with pytest.raises(Enough):
            plsc.train(**self.settings | {"train_num": 1000, "on_log": stop_there})
        return tensor_files(self.settings["output"])

    def load(self):
        self.model = plsc.load(self.settings["output"])
        return self.model.checkpoint.step

    def embed(self):
        return [self.model.embed(IMAGES).tolist() for _ in range(20)]

    def add(self):
        self.names.append(f"{self.prefix}{self.random.random()}")
        self.gallery.add(self.names[-1], [picture(self.random.randrange(1000))])
        return self.save()

    def remove(self):
        if self.names:
            self.gallery.remove(self.names.pop(self.random.randrange(len(self.names))))
        return self.save()

    def save(self):
        self.gallery.save(self.file)
        stored = plsc.Gallery.load(self.file, self.gallery.model).identities
        assert [name for name in stored if name.startswith(self.prefix)] == sorted(self.names)
        return sorted(self.names)

    def work(self):
        actions = 2 * [self.train, self.stop, self.load, self.embed, self.add, self.add, self.remove]
        self.random.shuffle(actions)
        return [action() for action in (self.train, self.load, *actions)]


def test_two_threads_in_random_order_get_what_each_gets_alone(tmp_path):
    results = {}
    for threads in (1, 2):
        folder = tmp_path / str(threads)
        folder.mkdir()
        pixel_model(folder)
        with ThreadPoolExecutor(threads) as pool:
            found = list(pool.map(Client.work, [Client(folder, seed) for seed in (1, 2)]))
        model = plsc.load(folder / "Identity4.onnx")
        results[threads] = found, plsc.Gallery.load(folder / "gallery.npz", model).identities
    assert results[1] == results[2]


def test_a_second_thread_is_kept_out_of_a_live_runs_folder(tmp_path):
    def try_another(_):
        with ThreadPoolExecutor(1) as pool, pytest.raises(plsc.UserError, match="in use"):
            (tmp_path / "run.lock").read_bytes()
            pool.submit(plsc.train, **TINY, output=tmp_path, resume=True).result()

    plsc.train(**TINY | {"train_num": 1}, output=tmp_path, on_log=try_another)


def test_the_callers_mode_and_random_numbers_are_left_alone(tmp_path):
    with ir.dynamic_mode():
        paddle.seed(5)
        expected = paddle.rand([4]).numpy()
        paddle.seed(5)
        with paddle.no_grad():
            quiet = plsc.train(**TINY, output=tmp_path / "quiet")
        assert paddle.in_dynamic_mode() and (paddle.rand([4]).numpy() == expected).all()
    assert tensor_files(quiet.last) == tensor_files(plsc.train(**TINY, output=tmp_path / "usual").last)


def test_a_stall_ends_the_run_and_not_its_caller(tmp_path):
    with pytest.raises(plsc.Aborted, match="stall_timeout"):
        plsc.train(**TINY, output=tmp_path, stall_timeout=2, on_log=lambda record: time.sleep(4))
    assert runs.saved_steps(tmp_path) in ([], [1])


def in_a_new_process(function, folder):
    line = [sys.executable, "-m", "tests.training.test_ownership", function.__name__, folder]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def twenty_runs_and_loads(folder):
    process = psutil.Process()
    taken = []
    left_by_models = []
    kept = []
    for number in range(20):
        # Centres and momentum take 24 MiB, and the backbone 12.
        sizes = {
            "num_classes": 50_000,
            "embedding_size": 64,
            "image_size": 256,
            "batch_size": 2,
            "train_num": 2,
        }
        try:
            plsc.train(**TINY | sizes, output=folder / str(number), on_log=fail if number % 2 else None)
        except Enough as error:
            kept.append(error)  # as a notebook does, with all its frames
        after_run = process.memory_info().rss >> 20
        plsc.load(folder / str(number)).embed(IMAGES)
        after_load = process.memory_info().rss >> 20
        taken.append([after_load, process.num_threads(), process.num_fds()])
        left_by_models.append(after_load - after_run)
    return taken, left_by_models


def fail(_):
    raise Enough


def test_twenty_runs_and_loads_leave_memory_threads_and_files_flat(tmp_path):
    rows, left_by_models = in_a_new_process(twenty_runs_and_loads, tmp_path)
    taken = np.array(rows)
    mebibytes, threads, files = taken[-4:].min(0) - taken[2:6].min(0)
    assert mebibytes < 24 and threads <= 0 and files <= 0, taken.T
    assert np.median(left_by_models) < 6, left_by_models


def across_a_fork(folder):
    """How a child ends that embeds with each kind of model, while a thread of its parent does."""
    run = plsc.train(**TINY, output=folder / "run")
    command(f"export --checkpoint_dir {run.last} --output_dir {folder}/paddle")
    models = [plsc.load(each) for each in (run.last, folder / "paddle", pixel_model(folder))]
    expected = [model.embed(IMAGES) for model in models]
    done = threading.Event()
    threading.Thread(target=lambda: [models[0].embed(IMAGES) for _ in iter(done.is_set, True)]).start()
    statuses = []
    for model, rows in zip(models, expected, strict=True):
        if not (child := os.fork()):
            try:
                os._exit(0 if np.allclose(model.embed(IMAGES), rows) else 1)
            except plsc.UserError:
                os._exit(2)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    done.set()
    return statuses


def test_after_a_fork_paddle_is_refused_and_onnx_works(tmp_path):
    assert in_a_new_process(across_a_fork, tmp_path) == [2, 2, 0]


def test_workers_read_the_file_that_is_mapped_and_not_its_namesake(tmp_path):
    class Mapped:
        def __init__(self, images):
            self.images = images

        def __len__(self):
            return len(self.images)

        def __getitem__(self, index):
            return self.images[index], index % 4

    images = np.stack([picture(number % 4, number, 16) for number in range(24)])
    np.save(tmp_path / "images.npy", images)
    data = Mapped(np.load(tmp_path / "images.npy", mmap_mode="r"))
    settings = {
        **TINY,
        "backbone": "SmallNet",
        "image_size": 16,
        "num_classes": 4,
        "sample_ratio": 1,
        "train_num": 2,
        "data": data,
    }
    expected = tensor_files(plsc.train(**settings, output=tmp_path / "alone").last)
    for name, change in (("renamed", os.rename), ("deleted", lambda _, old: os.remove(old))):
        change(tmp_path / "images.npy", tmp_path / "old.npy")
        np.save(tmp_path / "images.npy", images[::-1])
        assert (
            tensor_files(plsc.train(**settings | {"num_workers": 1}, output=tmp_path / name).last) == expected
        )


def test_a_users_files_in_the_output_folder_are_not_replaced(tmp_path):
    (tmp_path / "settings.yaml").write_text("# My own recipe\n")
    with pytest.raises(plsc.UserError, match="no run wrote it"):
        plsc.train(**TINY, output=tmp_path)
    assert os.listdir(tmp_path) == ["settings.yaml"]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
