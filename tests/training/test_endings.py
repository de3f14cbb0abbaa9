"""However a run ends, it saves, `best` is right, and its recipe repeats it."""

import contextlib
import functools
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

import plsc
from plsc.checkpoint import open_checkpoint
from plsc.evaluation.protocol import Result
from plsc.training.program import TrainingProgram
from tests.people import command, pixel_model, write_people
from tests.training import runs, tokens
from tests.training.runs import saved_steps, tensor_files

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("in_tmp_path")]

TINY = {**runs.TINY, "kernels": "graph"}
VALIDATED = {
    **TINY,
    "do_validation_while_train": True,
    "validation_interval_step": 1,
    "max_num_last_checkpoint": 1,
}


def scoring(monkeypatch, *summaries, identities=100):
    """Each is a mAP, or a mAP and a TAR."""

    def summary(scores):
        values = dict(zip(("map", "tar@0.001"), np.atleast_1d(scores).tolist(), strict=False))
        return values | {f"std_{key}": 0.02 for key in values} | {"identities": identities}

    given = map(summary, summaries)
    monkeypatch.setattr("plsc.evaluation.PairTarget.evaluate", lambda *_: Result(next(given)))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return plsc.train(**TINY, output=tmp_path_factory.mktemp("base")).last


@pytest.mark.parametrize(("step", "best"), [(0, 0), (1, 1), (2, 1)])
def test_a_stop_from_on_log_leaves_the_right_best(step, best, base, monkeypatch):
    scoring(monkeypatch, 0.5, 0.9, 0.6)
    with pytest.raises(SystemExit):
        plsc.train(
            **VALIDATED, pretrained=base, output="run", on_log=lambda r: r["step"] == step and sys.exit()
        )
    assert (open_checkpoint("run/best").step, open_checkpoint("run").step) == (best, step)


def test_best_goes_with_a_run_into_a_new_folder_and_on_to_a_tuning(base, monkeypatch):
    scoring(monkeypatch, 0.5, 0.9, 0.6, 0.7, 0.1)
    plsc.train(**VALIDATED | {"train_num": 2}, pretrained=base, output="first")
    run = plsc.train(**VALIDATED | {"train_num": 3}, output="second", resume=True, checkpoint_dir="first")
    assert run.best == Path("second/step-00000001").absolute()
    assert tensor_files(run.best) == tensor_files("first/best")
    plsc.train(
        **VALIDATED | {"train_num": 1, "lr": 0, "do_validation_while_train": False},
        pretrained="second",
        output="third",
    )
    assert open_checkpoint("third").settings["pretrained"] == os.path.abspath(run.best)


def test_a_runs_folder_as_the_teacher_is_its_best_checkpoint_also_on_resuming(base, monkeypatch):
    scoring(monkeypatch, 0.5, 0.9, 0.6)
    best = plsc.train(**VALIDATED | {"train_num": 2}, pretrained=base, output="first").best
    for steps in (1, 2):
        run = plsc.train(**TINY | {"train_num": steps}, teacher="first", output="student", resume=True)
        assert open_checkpoint(run.last).settings["teacher"] == str(best)
    shutil.rmtree(best)
    with pytest.raises(plsc.UserError, match="which is gone"):
        plsc.train(**TINY, teacher="first", output="student", resume=True)


def test_an_exit_from_the_data_or_from_a_signals_handler_saves_a_step_that_resumes(monkeypatch):
    whole = tensor_files(plsc.train(**TINY, output="whole").last)
    calls = iter(range(60, -1, -1))
    with pytest.raises(SystemExit):
        plsc.train(**TINY, output="data", transform=lambda image, _: image if next(calls) else sys.exit())

    def interrupted(program, steps_done, *arguments):
        start(program, steps_done, *arguments)
        if steps_done == 3:
            signal.raise_signal(signal.SIGUSR1)

    start = TrainingProgram.start
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(TrainingProgram, "start", interrupted)
        plsc.train(**TINY, output="signal")
    signal.signal(signal.SIGUSR1, before)
    for output in ("data", "signal"):
        assert 3 < saved_steps(Path(output))[0] < 7
        assert tensor_files(plsc.train(**TINY, output=output, resume=True).last) == whole


def test_settings_yaml_repeats_a_run_from_another_folder(tmp_path, monkeypatch):
    write_people("people", range(12), range(3))
    write_people("unseen", range(20, 24), range(2))
    Path("pairs.csv").write_text("first,second\np0,p1\n")
    own = {"data_dir": "people", "num_classes": None, "sample_ratio": None, "do_validation_while_train": True}
    first = plsc.train(**TINY | own, output="first", on_log=[].append)
    second = plsc.train(
        **TINY | own,
        output="second",
        pretrained="first",
        teacher=pixel_model("."),
        merge_classes="pairs.csv",
        val_targets="unseen",
    )
    monkeypatch.chdir(tmp_path / "people")
    for run in (first, second):
        again = plsc.train(tmp_path / run.output / "settings.yaml", output=tmp_path / f"{run.output}-again")
        assert tensor_files(again.last) == tensor_files(tmp_path / run.last)


@pytest.mark.parametrize(
    "given",
    [
        {"transform": functools.partial(tokens.drop_one)},
        {"extra_loss": lambda embeddings, _: embeddings.mean()},
        {"backbone_args": {"rows": tokens.ROWS, "unused": object()}, "backbone": tokens.bag},
    ],
)
def test_settings_yaml_asks_again_for_what_it_cannot_name(given):
    first = tokens.train("first", train_num=2, **given)
    with pytest.raises(plsc.UserError, match="was given as a Python object"):
        plsc.train("first/settings.yaml", data=tokens.items(), output="second")
    second = plsc.train("first/settings.yaml", data=tokens.items(), output="second", **given)
    assert tensor_files(second.last) == tensor_files(first.last)


def test_a_run_stays_in_its_folder_when_the_caller_moves(tmp_path):
    write_people("people", range(8), range(4))
    Path("elsewhere").mkdir()
    settings = VALIDATED | {"use_synthetic_dataset": False, "num_classes": None, "val_targets": []}
    run = plsc.train(
        **settings | {"data_dir": "people", "holdout_share": 0.4, "batch_size": 4},
        on_log=lambda _: os.chdir(tmp_path / "elsewhere"),
    )
    assert run.last.parent == tmp_path / "output/quickstart"
    assert open_checkpoint(run.last).settings["data_dir"] == [str(tmp_path / "people")]
    assert not os.listdir()


@pytest.mark.parametrize("step", [1, TINY["train_num"]])
def test_the_callers_handler_hears_of_a_signal_once_the_run_is_saved(step):
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(saved_steps(Path("run"))))
    try:
        with contextlib.suppress(plsc.Aborted):
            plsc.train(**TINY, output="run", on_log=lambda r: r["step"] == step and signal.raise_signal(15))
    finally:
        signal.signal(signal.SIGTERM, before)
    saved = saved_steps(Path("run"))
    assert saved and heard == [saved]


def test_ctrl_c_in_the_last_step_is_not_lost(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        plsc.train(**TINY | {"train_num": 1}, output="run", on_log=lambda _: signal.raise_signal(2))
    assert saved_steps(Path("run")) == [1]


def test_a_child_forked_in_on_log_ends_there():
    codes = []

    def fork(_):
        if not (child := os.fork()):
            sys.exit(7)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    plsc.train(**TINY | {"train_num": 2}, output="run", on_log=fork)
    assert codes == [7, 7]


def test_a_dry_run_names_the_source_of_each_setting(base, capsys):
    Path("mine.yaml").write_text("use_synthetic_dataset: true\nnum_classes: 53\nlr: 0.5\n")
    command(
        f"train --config_file mine.yaml --pretrained {base} --backbone {TINY['backbone']} --lr 0.7 --dry_run "
        "True"
    )
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert lines >= {
        "lr: 0.7 command line",
        "num_classes: 53 mine.yaml line 2",
        "sample_ratio: 1.0 the data",
        f"embedding_size: 8 checkpoint {base}",
    }


class CentreLoss(paddle.nn.Layer):
    def __init__(self, rows):
        super().__init__()
        self.centres = paddle.nn.Embedding(rows, 8)

    def forward(self, embeddings, labels):
        return (embeddings - self.centres(labels)).square().mean()


def centre_loss(rows):
    return lambda embeddings, labels: CentreLoss(rows)(embeddings, labels)


@pytest.mark.parametrize("settings", [{"momentum": 0}, {"extra_loss": centre_loss(6000)}])
def test_a_run_with_tables_resumes_bit_for_bit(settings):
    tokens.train("parts", **settings, train_num=5)
    assert tensor_files(tokens.train("parts", **settings, resume=True).last) == tensor_files(
        tokens.train("whole", **settings).last
    )


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"optimizer": "adamw"}, {"adam_beta2": 0.9}),
        ({}, {"momentum": 0}),
        ({"momentum": 0}, {"momentum": 0.9}),
    ],
)
def test_a_table_keeps_its_rows_under_another_optimizer_setting(first, then):
    before = tokens.train("run", **first, train_num=5).last
    after = tokens.train("run", **first | then, train_num=6, lr=0, resume=True).last
    tables = [open_checkpoint(each).backbone_weights()["table.weight"] for each in (before, after)]
    np.testing.assert_allclose(*tables, atol=1e-7)


class Branching(tokens.Bag):
    def forward(self, ids):
        rows = paddle.static.nn.cond(ids.sum() > 0, lambda: self.table(ids * 1), lambda: self.table(ids))
        return self.linear(rows.mean(1))


class OneHot(tokens.Bag):
    def forward(self, ids):
        return self.linear(paddle.nn.functional.one_hot(ids, tokens.ROWS).mean(1) @ self.table.weight)


def with_token(token):
    return [
        (np.append(array[1:], token) if at == 77 else array, label)
        for at, (array, label) in enumerate(tokens.items())
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": with_token(-1)}, r"data\[77\] looks up row -1 of a table whose rows are 0 to 4999"),
        ({"data": with_token(5000)}, r"data\[77\] looks up row 5000"),
        ({"data": with_token(-1), "backbone": Branching}, r"data\[77\] looks up row -1"),
        ({"data": with_token(5000), "backbone": OneHot}, r"data\[77\] looks up row 5000"),
        ({"transform": lambda array, _: array - 5000}, "what `transform` made of it, looks up row -"),
        ({"extra_loss": centre_loss(29)}, "looks up 30 labels in a table of 29 rows"),
        (
            {"data": [(array, 2 * 10**9 + label) for array, label in tokens.items()], "holdout_share": 0.2},
            "Number the labels from 0",
        ),
    ],
)
def test_an_index_outside_its_table_is_refused_before_any_step(settings, message):
    with pytest.raises(plsc.UserError, match=message):
        tokens.train("run", **settings)
    assert not saved_steps(Path("run"))


def test_a_model_refuses_a_token_outside_its_table():
    run = tokens.train("run", train_num=1)
    command("export --checkpoint_dir run --output_dir exported")
    for model in map(plsc.load, (run.last, "exported")):
        for token in (-1, 5000):
            with pytest.raises(plsc.UserError, match=f"looks up row {token} "):
                model.embed([[1, 2, 3, 4, token]])
    command("export --checkpoint_dir run --output_dir onnx --export_type onnx")
    for token in (-1, 5000):
        with pytest.raises(plsc.UserError, match="out of data bounds"):
            plsc.load("onnx").embed([[1, 2, 3, 4, token]])


def test_a_checkpoint_that_would_not_fit_on_the_disk_is_refused_before_any_step(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 100}))
    with pytest.raises(plsc.UserError, match="a checkpoint takes"):
        plsc.train(**TINY, output="run")


@pytest.mark.parametrize(
    ("scores", "settings", "best", "advice"),
    [
        ([(0.9, 0.79), (0.901, 0.7)], {}, 0, "damaged"),
        ([(0.9, 0.79), (0.92, 0.78)], {}, 1, "the best checkpoint is"),
        ([(0.9, 0.79), (0.92, 0.775), (0.93, 0.76)], {}, 1, "the best checkpoint is"),
        ([(0.9, 0.79), (0.8, 0.85)], {"best_metric": "TAR@1e-3"}, 1, "generated tar@0.001: 0.7900 before"),
        ([(0.9, 0.79), (0.95, 0.7)], {"best_metric": "map"}, 1, "generated map: 0.9000 before"),
        ([(1, 0.79), (1, 0.85)], {}, 1, "the best checkpoint is"),
        ([0.9, 0.6, 0.7, 0.8, 0.85], {}, 0, "its scores fell, so lower lr or raise train_num"),
        ([0.5, 0.6, 0.7, 0.8], {}, 3, "still rising"),
    ],
)
def test_best_follows_every_score_or_the_one_that_is_asked_for(
    scores, settings, best, advice, base, monkeypatch, capsys
):
    scoring(monkeypatch, *scores)
    run = plsc.train(**VALIDATED | {"train_num": len(scores) - 1}, **settings, pretrained=base, output="run")
    assert open_checkpoint(run.best).step == best and advice in capsys.readouterr().out


@pytest.mark.parametrize(("scores", "best"), [((0.9, 0.905), 0), ((0.9, 0.915, 0.905), 1), ((1, 1), 0)])
def test_the_starting_weights_stay_the_best_until_clearly_beaten(scores, best, base, monkeypatch):
    scoring(monkeypatch, *scores)
    run = plsc.train(**VALIDATED | {"train_num": len(scores) - 1}, pretrained=base, output="run")
    assert open_checkpoint(run.best).step == best


def test_two_identities_choose_nothing(base, monkeypatch, capsys):
    scoring(monkeypatch, 0.9, 1.0, 1.0, 1.0, 0.7, identities=2)
    two_steps = VALIDATED | {"train_num": 2}
    assert open_checkpoint(plsc.train(**two_steps, pretrained=base, output="tuned").best).step == 0
    assert "too few identities" in capsys.readouterr().out
    assert open_checkpoint(plsc.train(**two_steps, output="new").best).step == 2


def test_a_best_metric_that_is_not_scored_is_refused_before_any_step(monkeypatch):
    scoring(monkeypatch, (0.9, 0.8))
    with pytest.raises(
        plsc.UserError, match=r"best_metric rank3 is not among the scores: they are map, tar@0\.001"
    ):
        plsc.train(**VALIDATED, best_metric="rank3", output="run")


def test_a_job_is_planned_for_gpus_that_are_not_here(capsys):
    job = "train --config_file webface42m_vit_b --backbone ViT_tiny --dry_run True --ranks 8 --gpu_memory"
    command(f"{job} 80")
    printed = capsys.readouterr().out
    assert "on 8 GPU rank(s)" in printed and "steps of 24,576 images, learning rate 0.001 with" in printed
    assert "each rank holds 257,489 classes" in printed and "(attention, tokens, update)" in printed
    most = int(printed.split("at most ")[1].split()[0].replace(",", ""))
    command(f"{job} 80 --num_classes {most}")
    command(f"{job} 80 --num_classes {most + 8}", 2)
    assert "it would fit with center_dtype: bfloat16" in capsys.readouterr().err
    command(job.replace("True", "False") + " 80", 2)
