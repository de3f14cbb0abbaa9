import subprocess
import sys

import pytest

from plsc.commands import run
from plsc.errors import UserError
from plsc.settings import Settings
from plsc.settings.checking import FIELDS
from plsc.settings.recipe import MAX_RECIPE_BYTES
from plsc.settings.values import Span
from tests.launching import ROOT
from tests.training.runs import read_settings

# Flag: its default, a value as typed, and what that means.
ARCFACE_PADDLE_FLAGS = {
    "is_static": (True, "t", True),
    "backbone": ("FresResNet100", "MobileFaceNet_128", "MobileFaceNet_128"),
    "classifier": ("LargeScaleClassifier", "LargeScaleClassifier", "LargeScaleClassifier"),
    "embedding_size": (512, "128", 128),
    "model_parallel": (True, "False", False),
    "sample_ratio": (None, "1.0", 1.0),
    "loss": ("ArcFace", "SphereFace", "SphereFace"),
    "dropout": (0.0, "0.4", 0.4),
    "fp16": (True, "False", False),
    "init_loss_scaling": (128, "64", 64),
    "max_loss_scaling": (128, "1024", 1024),
    "incr_every_n_steps": (2000, "500", 500),
    "decr_every_n_nan_or_inf": (1, "2", 2),
    "incr_ratio": (2, "4", 4),
    "decr_ratio": (0.5, "0.25", 0.25),
    "use_dynamic_loss_scaling": (True, "0", False),
    "custom_white_list": ([], "matmul, conv2d", ["matmul", "conv2d"]),
    "custom_black_list": ([], "prelu", ["prelu"]),
    "lr": (0.1, "1e-2", 0.01),
    "lr_decay": (0.1, "0.5", 0.5),
    "weight_decay": (5e-4, "0", 0),
    "momentum": (0.9, "0.8", 0.8),
    "train_unit": ("step", "epoch", "epoch"),
    "warmup_num": (Span(1000, "step"), "0", Span(0)),
    "train_num": (Span(180000, "step"), "25", Span(25)),
    "decay_boundaries": ([Span(n, "step") for n in (100000, 140000, 160000)], "10,16", [Span(10), Span(16)]),
    "use_synthetic_dataset": (False, "True", True),
    "dataset": (None, "MS1M_v3", "MS1M_v3"),
    "data_dir": ([], "MS1M_v3/", ["MS1M_v3/"]),
    "label_file": ([], "MS1M_v3/label.txt", ["MS1M_v3/label.txt"]),
    "is_bin": (False, "true", True),
    "num_classes": (None, "93431", 93431),
    "batch_size": (64, "128", 128),
    "num_workers": (None, "0", 0),  # It follows the cores, up to 8.
    "do_validation_while_train": (True, "False", False),
    "validation_interval_step": (2000, "100", 100),
    "val_targets": (["lfw", "cfp_fp", "agedb_30"], "lfw,calfw", ["lfw", "calfw"]),
    "logdir": (None, "./log", "./log"),
    "log_interval_step": (10, "100", 100),
    "output": (None, "run", "run"),
    "resume": (False, "True", True),
    "checkpoint_dir": (None, "run/step-00000100", "run/step-00000100"),
    "max_num_last_checkpoint": (3, "1", 1),
    "seed": (0, "7", 7),
    "data_format": ("NHWC", "NCHW", "NCHW"),
    "grad_norm_clip": (None, "2.0", 2),
}

CLEAN = "data_dir: my façes\nlr: 0.0001\nnum_classes: 1000\nfp16: false\ndecay_boundaries: [10, 16]\n"


def from_flags(line):
    return read_settings(line.split())


@pytest.fixture
def from_yaml(tmp_path):
    def read(content, *flags):
        path = tmp_path / "my.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_settings(["--config_file", str(path), *flags])

    return read


def test_every_arcface_paddle_flag_is_read_alike_as_a_flag_and_from_yaml(from_yaml):
    flags = ARCFACE_PADDLE_FLAGS
    typed = read_settings([word for name, (_, text, _) in flags.items() for word in (f"--{name}", text)])
    for name, (default, _, meaning) in flags.items():
        assert (getattr(Settings(), name), getattr(typed, name)) == (default, meaning), name
    assert from_yaml("".join(f"{name}: {text}\n" for name, (_, text, _) in flags.items())) == typed


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(": ", ":\t").replace("\n", " \t\n\n"),
        "---\n# A note.\n" + CLEAN.replace("\n", "  # Another.\n").rstrip("\n"),
        CLEAN.replace("0.0001", "1e-4").replace("1000", "1e3").replace("false", "No"),
        CLEAN.replace("0.0001", "'1.0E-4'").replace("1000", "1000.0").replace("false", '"False"'),
        CLEAN.replace("1000", "1_000").replace("[10, 16]", "10,16"),
        CLEAN.replace("1000", "01000").replace(" [10, 16]", "\n  - 10\n  - 16.0"),
        CLEAN + "lr: 0.0001\ncheckpoint_dir: None\npretrained:\ncustom_white_list: ~\n",
    ],
)
def test_yaml_as_people_save_it(from_yaml, saved):
    settings = from_yaml(saved)
    assert (settings.lr, settings.num_classes, settings.data_dir) == (1e-4, 1000, ["my façes"])
    assert settings.model_dump() == from_yaml(CLEAN).model_dump()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN + "lr: 0.2\n", r"my.yaml line 6: lr already has another value at .*line 2"),
        (
            CLEAN + "sample_rate: 0.2\n",
            r"line 6: there is no setting 'sample_rate'; did you mean sample_ratio\?",
        ),
        (CLEAN + "network: r50\n", r"did you mean backbone\?"),
        (CLEAN + "momentum: 0,9\n", "line 6: momentum is '0,9', but should be a valid number$"),
        (CLEAN + "momentum: .nan\n", "line 6: momentum"),
        (CLEAN + "weight_decay: inf\n", "line 6: weight_decay .* finite"),
        (CLEAN + "batch_size: 1,024\n", "line 6: batch_size is '1,024'"),
        (CLEAN + "batch_size: 3.5\n", "line 6: batch_size is '3.5'"),
        (CLEAN + "batch_size:\n", "line 6: batch_size needs a value"),
        (CLEAN + "resume: maybe\n", "line 6: resume is 'maybe'"),
        (CLEAN + "optimizer:\n  name: adamw\n", "line 6: optimizer holds nested settings"),
        (CLEAN + "seed:3\nloss: ArcFace\n", "line 6 is not valid YAML"),
        (CLEAN + "  seed: 3\n", "line 6 is not valid YAML"),
        (CLEAN + 'output: "C:\\Users\\me"\n', "line 6 is not valid YAML"),
        (CLEAN + "---\nseed: 3\n", "is not valid YAML: expected a single document"),
        (CLEAN.encode("latin-1"), "line 1 is not UTF-8"),
        ("lr = 0.1\n", "line 1: expected lines of `name: value`"),
        (CLEAN.replace("[10, 16]", "100,000"), "decay_boundaries must increase"),
        pytest.param("#" * (MAX_RECIPE_BYTES + 1), "over 64 KiB", id="too long"),
    ],
)
def test_a_doubtful_recipe_is_refused_with_its_line(from_yaml, saved, message):
    with pytest.raises(UserError, match=message):
        from_yaml(saved)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batchsize 8", "no setting 'batchsize'; did you mean batch_size?"),
        ("--sample-ratio=0.5", "did you mean sample_ratio?"),
        ("--config x.yaml", "did you mean config_file?"),
        ("--sample_ratio 1.5", "sample_ratio is '1.5', but should be less than or equal to 1"),
        ("--lr", "--lr: expected one argument"),
        ("--loss ArcFaces", "loss is 'ArcFaces', but should be one of ArcFace, CosFace"),
        ("--backbone FresResNet5", "did you mean FresResNet50?"),
        ("--is_static False", "leave is_static out"),
        ("--config_file configs/ms1mv3_r50.py", "as a line `NAME: VALUE` of a .yaml file"),
        ("--config_file quikstart", "did you mean quickstart?"),
        ("--config_file mine/quickstart.yaml", "mine/quickstart.yaml is neither a file nor"),
        ("--config_file omniglot", "give --data_dir"),
        ("--train_num 0", "train_num is 0"),
        ("--train_num -5", "train_num is '-5'"),
        ("--warmup_num 0.5", "steps must be whole"),
        ("--rotation_jitter 200", "rotation_jitter is '200', but should be less than or equal to 180"),
        ("--num_classes None", "use_synthetic_dataset needs num_classes"),
        ("--data_dir no/such/folder", "no/such/folder does not exist"),
        ("--seed 1 stray", "unexpected 'stray'"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing_behind(flags, message, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("train", ["--config_file", "quickstart", *flags.split()]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.system
def test_a_label_out_of_range_is_refused_before_paddle_loads(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.png").touch()
    (tmp_path / "label.txt").write_text("a.png\t0\nb.png\t7\n")
    check = "import sys, plsc.commands as c; status = c.main(); print(status, 'paddle' in sys.modules)"
    flags = ["--config_file", "quickstart", "--data_dir", tmp_path, "--num_classes", "5"]
    command = [sys.executable, "-c", check, "train", *flags, "--output", tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "2 False\n"
    (line,) = done.stderr.splitlines()
    assert "line 2" in line and "label 7" in line


def test_flags_win_and_take_the_usual_shapes(from_yaml, tmp_path):
    flags = "--lr=0.5 --resume --val_targets lfw cfp_fp --loss cosface --decay_boundaries"
    settings = from_yaml(CLEAN, *flags.split(), "")
    assert (settings.lr, settings.resume, settings.loss) == (0.5, True, "CosFace")
    assert (settings.val_targets, settings.decay_boundaries) == (["lfw", "cfp_fp"], [])
    assert (settings.num_classes, settings.output) == (1000, "output/my")
    with_comma = tmp_path / "faces, cleaned"
    with_comma.mkdir()
    assert from_yaml(CLEAN, "--data_dir", str(with_comma)).data_dir == [str(with_comma)]
    assert from_yaml(CLEAN, "--data_dir", "a,b").data_dir == ["a", "b"]


def test_other_data_drops_what_a_bundled_recipe_says_of_its_own(from_yaml):
    settings = from_flags("--config_file quickstart --data_dir D")
    assert (settings.use_synthetic_dataset, settings.num_classes) == (False, None)
    assert "generated" not in settings.val_targets
    assert from_flags("--config_file ms1mv3_r50 --data_dir D").num_classes is None
    assert from_yaml(CLEAN, "--data_dir", "a copy").num_classes == 1000
    speed_run = from_flags("--config_file ms1mv3_r50 --use_synthetic_dataset True")
    assert speed_run.num_classes == 93431 and speed_run.val_targets == Settings().val_targets
    same_data = from_flags("--config_file quickstart --use_synthetic_dataset True")
    assert same_data.val_targets == ["generated"]


def test_another_loss_drops_the_recipes_margins():
    settings = from_flags("--config_file quickstart --loss ArcFace --scale 20")
    assert (settings.margin3, settings.scale) == (None, 20)
    assert from_flags("--config_file quickstart --loss cosface").margin3 == 0.2


def test_a_recipes_epochs_stay_epochs_under_another_unit():
    settings = from_flags("--config_file ms1mv3_r50 --data_dir D --train_unit step --train_num 20")
    assert settings.train_num == Span(20)
    assert settings.decay_boundaries == [Span(10, "epoch"), Span(16, "epoch"), Span(22, "epoch")]


def test_help_shows_every_setting(capsys):
    with pytest.raises(SystemExit):
        read_settings(["--help"])
    shown = capsys.readouterr().out
    assert all(f"--{name} " in shown for name in FIELDS)


@pytest.mark.parametrize(
    ("recipe", "decay"),
    [("glint360k_r100", 1e-4), ("ms1mv2_r100", 5e-4), ("webface42m_r100", 5e-4), ("webface42m_vit_b", 0.1)],
)
def test_arcface_torchs_recipes_decay_linearly_and_clip_the_backbone_alone(recipe, decay):
    found = read_settings(["--config_file", recipe, "--data_dir", "unused"])
    assert (found.lr_schedule, found.lr_power, found.weight_decay) == ("polynomial", 1, decay)
    assert found.backbone_grad_clip * found.accumulate_steps == pytest.approx(5) and not found.grad_norm_clip
    assert found.lr_batch_size == 8 * found.batch_size * found.accumulate_steps


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("", "NHWC"),
        ("--fp16 False", "NCHW"),
        ("--amp_dtype bfloat16", "NHWC"),
        ("--amp_dtype bfloat16 --kernels head,update", "NCHW"),
        ("--fp16 0 --data_format NHWC", "NHWC"),
    ],
)
def test_the_layout_follows_the_precision_unless_it_is_set(flags, layout):
    assert read_settings(["--data_dir", "unused", *flags.split()]).data_format == layout


def test_backbone_args_are_typed_as_people_mean_them(from_yaml):
    expected = {"depth": 10, "rate": 1e-3, "name": "007", "bias": False, "sizes": [1, 2], "act": "relu"}
    text = "{depth: 010, rate: 1e-3, name: '007', bias: False, sizes: [1, 2], act: relu}"
    assert from_yaml(f"data_dir: x\nbackbone_args: {text}").backbone_args == expected
    assert read_settings(["--data_dir=x", "--backbone_args", text]).backbone_args == expected
    for bad in ("depth=4", "{depth:4}", "{a: &x [*x]}"):
        with pytest.raises(UserError, match="backbone_args"):
            read_settings(["--data_dir=x", "--backbone_args", bad])
