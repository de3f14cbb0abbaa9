"""The trainer on two GPUs, whose host runs ahead of them."""

import os
import signal

import numpy as np
import pytest

import plsc
from plsc import scope
from plsc.checkpoint import open_checkpoint
from plsc.data.loading.loader import Loader
from plsc.distributed import job
from plsc.training import program
from plsc.training.program import TrainingProgram
from tests.gpu.on_stand_in.steps import of_kind
from tests.training.runs import assert_same_weights, history

SETTINGS = {
    **{"backbone": "tests.gpu.on_stand_in.steps:Smallest", "image_size": 8, "embedding_size": 8},
    **{"use_synthetic_dataset": True, "num_classes": 60, "sample_ratio": 0.3, "loss": "AdaFace", "scale": 8},
    **{"train_num": 10, "warmup_num": 2, "num_workers": 0, "log_interval_step": 1, "backbone_grad_clip": 5},
    **{"init_loss_scaling": 8, "do_validation_while_train": False, "decr_every_n_nan_or_inf": 1},
    **{"batch_size": 2, "incr_every_n_steps": 3, "max_loss_scaling": 64},
}
ACCUMULATING = {"accumulate_steps": 2, "optimizer": "adamw", "lr": 0.01, "center_update": "sampled"}
either_step = pytest.mark.parametrize("choices", [{}, ACCUMULATING], ids=["plain", "accumulating"])


@pytest.fixture
def folder(tmp_path):
    """One that both ranks have."""
    return type(tmp_path)(job.all_gather_json(str(tmp_path))[0])


def train(output, **choices):
    return plsc.train(output=output, **SETTINGS | choices)


def before_each_run(monkeypatch, act):
    start = TrainingProgram.start

    def acting(self, steps_done, part, *arguments):
        act(self, steps_done, part)
        start(self, steps_done, part, *arguments)

    monkeypatch.setattr(TrainingProgram, "start", acting)


def waiting_for_each_step(monkeypatch):
    """The trainer as it is where the host decides: it reads each step's flag, and branches on it."""
    monkeypatch.setattr(program, "_LEAD", 0)
    monkeypatch.setattr("plsc.step.passes.skipping._can_read_a_flag", lambda _: False)


@either_step
def test_an_ordinary_step_waits_only_for_work_two_steps_old(choices, card, folder, monkeypatch):
    logs = {}
    before_each_run(
        monkeypatch, lambda _, step, part: logs.setdefault(step - (part == 0), []).extend(card.take_log())
    )
    train(folder / "run", on_log=lambda record: None, **choices)
    for step in range(3, 8):
        work = sum(entry.kind not in ("wait", "join") for entry in logs[step])
        waits = [entry.name.split() for entry in of_kind(logs[step], "wait")]
        assert waits and all(words[0] == "event" and int(words[2]) >= 2 * work for words in waits), waits
        # The lead is bounded: the last wait is for the end of the step before those two.
        assert int(waits[-1][2]) < 3 * work


def overflow_on_rank_1(monkeypatch, steps):
    """Its features are infinite in those steps, which no other rank can know."""

    def act(running, steps_done, part):
        is_hit = job.rank() == 1 and steps_done in steps and part == 0
        poison = running.backbone_variables["poison"]
        scope.write(poison, np.array([1e30 if is_hit else 1], np.float32))

    before_each_run(monkeypatch, act)


@either_step
def test_an_overflow_and_a_stop_give_the_weights_of_a_host_that_waits(choices, folder, monkeypatch):
    def stop_in_step_6(_, steps_done, part):
        if job.rank() == 1 and (steps_done, part + 1) == (4, choices.get("accumulate_steps", 1)):
            os.kill(os.getpid(), signal.SIGTERM)

    def stopped(name):
        handler = signal.getsignal(signal.SIGTERM)
        with monkeypatch.context() as patch, pytest.raises(plsc.Aborted, match="SIGTERM after step 6"):
            before_each_run(patch, stop_in_step_6)
            train(folder / name, **choices)
        signal.signal(signal.SIGTERM, handler)

    overflow_on_rank_1(monkeypatch, (2, 5))
    stopped("ahead")
    with monkeypatch.context() as patch:
        waiting_for_each_step(patch)
        stopped("waiting")
        train(folder / "unbroken", **choices)
    assert_same_weights(folder / "ahead", folder / "waiting")
    train(folder / "ahead", resume=True, **choices)
    assert_same_weights(folder / "ahead", folder / "unbroken")
    assert history(folder / "ahead") == history(folder / "unbroken")
    assert open_checkpoint(folder / "ahead").manifest.progress.skipped_steps == 2


def test_max_skipped_steps_ends_the_run_at_its_step(folder, monkeypatch):
    overflow_on_rank_1(monkeypatch, (2, 3))
    with pytest.raises(plsc.Aborted, match=r"stopped at step 4: .* 2 steps in a row"):
        train(folder / "run", max_skipped_steps=2)
    assert len(history(folder / "run")) == 3


@pytest.mark.parametrize(("raises_at", "saved"), [(2, 5), (9, 10)])
def test_an_error_in_on_log_saves_a_step_that_resumes_exactly(raises_at, saved, folder):
    seen = []

    def on_log(record):
        seen.append(record["step"])
        if record["step"] == raises_at:
            raise KeyError("enough")

    with pytest.raises(KeyError if job.rank() == 0 else plsc.Aborted):
        train(folder / "run", on_log=on_log)
    assert open_checkpoint(folder / "run").step == saved
    if job.rank() == 0:
        assert seen == list(range(1, raises_at + 1))
    train(folder / "run", resume=True)
    train(folder / "unbroken")
    assert_same_weights(folder / "run", folder / "unbroken")
    assert history(folder / "run") == history(folder / "unbroken")


def test_no_step_trains_on_data_that_one_rank_could_not_read(folder, monkeypatch):
    batches = Loader.batches

    def failing(loader, *arguments, **keywords):
        for number, batch in enumerate(batches(loader, *arguments, **keywords)):
            if job.rank() == 1 and number == 4:
                raise plsc.UserError("the disk has gone")
            yield batch

    with monkeypatch.context() as patch, pytest.raises(plsc.UserError, match="the disk has gone; saved"):
        patch.setattr(Loader, "batches", failing)
        train(folder / "run")
    assert open_checkpoint(folder / "run").step == 4
    train(folder / "run", resume=True)
    train(folder / "unbroken")
    assert_same_weights(folder / "run", folder / "unbroken")
