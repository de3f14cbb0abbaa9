"""`make device-check`: the commands that a user with two GPUs runs, on two simulated GPUs.

The faces are ORL's, if PLSC_TEST_DATA names the folder of their archive, and generated ones otherwise.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml

from plsc.cache import cache_folder
from plsc.checkpoint import open_checkpoint
from plsc.trials.cases import LOW_PRECISION_TOLERANCE
from tests.gpu.stand_in.building import with_stand_in
from tests.launching import ROOT, environment, launch, launch_command, running
from tests.training.runs import assert_same_weights, history, metrics
from tests.training.test_faults import exit_status, wait_for_steps

STEPS = 40
CALM_STEPS = 12
IRESNET = "tests.training.tiny_nets:TinyIResNet"
VIT = "tests.training.tiny_nets:TinyViT"
FAMILIES = {IRESNET: "batch_norm, update", VIT: "tokens, update"}
RUN = {
    "config_file": "quickstart",
    "backbone": IRESNET,
    "image_size": 18,
    "embedding_size": 32,
    "batch_size": 8,
    "sample_ratio": 0.6,
    "lr": 0.5,
    "train_num": STEPS,
    "warmup_num": 4,
    "lr_schedule": "step",
    "decay_boundaries": 30,
    "backbone_grad_clip": 5,
    "log_interval_step": 1,
    "validation_interval_step": 20,
    "num_workers": 1,
}


@pytest.fixture(scope="module")
def data(real_data, tmp_path_factory):
    """The flags that choose the faces: 30 people to train on, and pairs of 10 others."""
    if "PLSC_TEST_DATA" not in os.environ:
        print("\nPLSC_TEST_DATA is not set: training on generated faces")
        return {"num_classes": 30}
    people = sorted(real_data("orl").glob("s*"))
    folder = tmp_path_factory.mktemp("faces")
    for person in people[:30]:
        shutil.copytree(person, folder / "train" / person.name)
    images = [image for person in people[30:] for image in sorted(person.iterdir())[:6]]
    pairs = list(itertools.combinations(images, 2))
    same = [(first, second) for first, second in pairs if first.parent == second.parent]
    others = [(first, second) for first, second in pairs if first.parent != second.parent]
    lines = [f"{a} {b} 1\n{c} {d} 0\n" for (a, b), (c, d) in zip(same, others[::10], strict=False)]
    (folder / "pairs.txt").write_text("".join(lines))
    return {"data_dir": folder / "train", "val_targets": folder / "pairs.txt"}


def flags(data, output, **settings):
    settings = {**RUN, **data, "output": output, **settings}
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def train(data, output, variables, root=ROOT, **settings):
    arguments = flags(data, output, **settings)
    return launch(2, root / "tools/train.py", *arguments, log_dir=f"{output}-logs", variables=variables)


def command(*arguments, variables):
    done = subprocess.run(
        [sys.executable, "-m", "plsc", *map(str, arguments)], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losses(output):
    return np.array([record["loss"] for record in metrics(output)], float)


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    """Two simulated GPUs on which no kernel has ever been tried."""
    cache = tmp_path_factory.mktemp("cache")
    for built in cache_folder().glob("*-gpu-*.s[oh]*"):
        (cache / built.name).symlink_to(built)
    return with_stand_in(PLSC_CACHE_DIR=str(cache))


@pytest.fixture(scope="module", params=[IRESNET, VIT])
def half_run(data, gpus, tmp_path_factory, request):
    """After some steps, the loss scale leaps so high that float16 overflows."""
    output = tmp_path_factory.mktemp("half") / "run"
    settings = {"backbone": request.param, "fp16": True, "init_loss_scaling": 64, "max_loss_scaling": 2**18}
    settings |= {"incr_every_n_steps": CALM_STEPS, "incr_ratio": 4096, "decr_ratio": 1 / 64}
    if request.param == VIT:
        settings |= {"optimizer": "adamw", "lr": 0.1, "dropout": 0.1}
    return output, settings, train(data, output, gpus, **settings)


def test_float16_trains_with_every_family_and_loss_scaling(half_run):
    output, settings, printed = half_run
    assert "on 2 GPU rank(s)" in printed and "native softmax in float16, fused lazy update" in printed
    assert f"backbone: native kernels ({FAMILIES[settings['backbone']]})" in printed
    records = metrics(output)
    skipped = records[-1]["skipped_steps"]
    assert 0 < skipped < 10 and records[CALM_STEPS]["loss_scale"] == 2**18
    start = np.mean(losses(output)[:8])
    end = np.mean(losses(output)[-8:])
    (summary,) = records[-1]["validation"].values()
    print(f"\nloss {start:.2f} -> {end:.2f}, {skipped} skipped, accuracy {summary['accuracy']:.3f}")
    assert end < 0.8 * start and summary["accuracy"] > 0.65


def test_the_losses_follow_those_of_the_built_in_ops(data, gpus, half_run, tmp_path):
    """Until the first overflow. The built-in ops overflow sooner, since more of their gradients are half."""
    native, settings, _ = half_run
    short = {"train_num": CALM_STEPS, "decay_boundaries": CALM_STEPS, "do_validation_while_train": False}
    train(data, tmp_path / "run", gpus, **settings, **short, kernels="graph")
    differences = abs(losses(native)[:CALM_STEPS] / losses(tmp_path / "run") - 1)
    print(f"\nlargest relative difference in {len(differences)} losses: {differences.max():.1e}")
    assert differences.max() < LOW_PRECISION_TOLERANCE


def test_a_stopped_run_resumes_to_the_same_weights(data, gpus, half_run, tmp_path):
    unbroken, settings, _ = half_run
    output = tmp_path / "run"
    logs = tmp_path / "logs"
    arguments = flags(data, output, **settings)
    launcher = launch_command(2, ROOT / "tools/train.py", *arguments, log_dir=logs)
    with running(launcher, tmp_path / "log", **gpus) as job:
        wait_for_steps(output, 12, job)
        job.children()[1].terminate()
        exit_status(job, 60)
    step = open_checkpoint(output).step
    assert 12 <= step < STEPS
    assert all(f"stopped by SIGTERM after step {step}" in log.read_text() for log in logs.glob("workerlog.*"))
    assert f"at step {step}" in train(data, output, gpus, resume=True, **settings)
    assert history(output) == history(unbroken)
    assert_same_weights(output, unbroken)


def test_the_exported_model_scores_as_the_run_did(data, gpus, half_run, tmp_path):
    output, _, _ = half_run
    export_flags = ["--checkpoint_dir", output, "--export_type", "onnx", "--output_dir", tmp_path]
    command("export", *export_flags, variables=gpus)
    (expected,) = metrics(output)[-1]["validation"].values()
    for model in (("--checkpoint_dir", output), ("--onnx_file", next(tmp_path.glob("*.onnx")))):
        target = data.get("val_targets", "generated")
        printed = command("validation", *model, "--val_targets", target, "--json", variables=gpus)
        (found,) = json.loads(printed).values()
        assert found["accuracy"] == pytest.approx(expected["accuracy"], abs=0.004)
        assert found["xnorm"] == pytest.approx(expected["xnorm"], rel=1e-4)


def test_float32_losses_are_those_of_the_cpu(data, gpus, tmp_path):
    smooth = {"backbone": "tests.training.tiny_nets:SmoothNet"}
    train(data, tmp_path / "gpu", gpus, **smooth)
    assert "on 2 CPU rank(s)" in train(data, tmp_path / "cpu", environment(), **smooth)
    differences = abs(losses(tmp_path / "gpu") - losses(tmp_path / "cpu"))
    print(f"\nlargest difference in {len(differences)} losses: {differences.max():.1e}")
    assert len(differences) == STEPS and differences.max() < 1e-3


def test_plsc_check_passes_on_both(gpus):
    printed = command("check", "--quick", variables=gpus)
    assert re.search(r"^PASS: \d+ cases on 2 GPU rank\(s\)$", printed, re.MULTILINE)
    assert "rank 1: stand-in" in printed and "pass  reduce_scatter" in printed
    assert "pass  a batch norm behind frozen layers" in printed and "will use the plain form" in printed
    for family in ("head", "batch_norm", "tokens", "update"):
        assert f"pass  {family} against built-in ops" in printed


def test_plsc_benchmark_times_a_recipes_whole_step(gpus, tmp_path):
    recipe = tmp_path / "small.yaml"
    published = yaml.safe_load((ROOT / "configs/ms1mv3_r50.yaml").read_text())
    recipe.write_text(yaml.safe_dump({**published, "backbone": "SmallNet", "image_size": 16}))
    sizes = "--num_classes=200", "--embedding_size=16", "--batch_size=4", "--seconds=0.2", "--rounds=1"
    printed = command("benchmark", "--recipes", recipe, *sizes, "--output", tmp_path, variables=gpus)
    assert "Whole steps on 2 rank(s) of stand-in" in printed and "| Images a second |" in printed
    ((result,),) = json.loads((tmp_path / "results.json").read_text()).values()
    assert result["images"] == 8 and not result["note"] and 0 < result["peak_bytes"] < 2**30
    assert result["host_seconds"] > 0 and result["head_seconds"] > 0
    assert ("| host |" if result["host_seconds"] > 0.9 * result["seconds"] else "| GPU |") in printed
    assert f"| {recipe} | {8 / result['seconds']:,.0f} |" in printed


def test_both_fail_without_the_rings_creation(data, gpus, tmp_path):
    for folder in ("plsc", "tools", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    source = tmp_path / "plsc/device/gpu.py"
    without, count = re.subn(
        r"paddle\.distributed\.collective\._init_parallel_env\(.*", "pass", source.read_text()
    )
    assert count == 1
    source.write_text(without)
    broken = {**gpus, "PYTHONPATH": f"{tmp_path}:{ROOT}", "PYTHONSAFEPATH": "1"}
    with pytest.raises(AssertionError, match="the ring has no communicator"):
        train(data, tmp_path / "run", broken, root=tmp_path)
    done = subprocess.run(
        [sys.executable, tmp_path / "tools/check.py"], env=broken, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert re.search(r"FAIL at the step 'starting': .* no communicator.*\nWorkaround: ", done.stdout)
