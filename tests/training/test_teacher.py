"""Learning another model's embeddings, and using that model's gallery."""

import numpy as np
import onnx
import onnxruntime
import pytest

import plsc
from plsc.checkpoint import open_checkpoint
from plsc.errors import UserError
from plsc.settings import Layers
from plsc.timing.recipes import time_recipe
from plsc.training.program import TrainingProgram
from tests.convert import onnx_cases
from tests.evaluation.direct import unit
from tests.launching import launch
from tests.people import command, picture, pixel_model, printed_json, table, write_people
from tests.training.runs import assert_same_weights, metrics

PLAIN = {"random_mirror": False, "random_crop": 0, "color_jitter": 0, "rotation_jitter": 0}
USUAL = {"num_workers": 0, "batch_size": 12, "log_interval_step": 1, "fp16": False}
IN_THE_STEP = {"teacher_once": False, "teacher_weight": 64, "optimizer": "momentum", "weight_decay": 5e-4}


def linear_model(folder):
    body = "f = Flatten(x) y = MatMul(f, w)"
    weights = {"w": (48, 48)}
    file = onnx_cases.write(folder / "linear.onnx", body, weights, image="3,4,4")
    model = onnx.load(file)
    onnx.helper.set_model_props(model, {"input_mean": "127.5", "input_std": "127.5"})
    onnx.save(model, file)
    return file


def distil(folder, output, **settings):
    usual = {**USUAL, "data_dir": folder / "people", "pretrained": folder / "linear.onnx", "train_num": 4}
    return plsc.train("distill", output=folder / output, **usual | {"holdout_share": 0} | settings).last


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    write_people(folder / "people", range(4), range(3), side=8)
    write_people(folder / "flat", range(100, 160), range(2), "{person}_{shot}.png", side=8)
    write_people(folder / "unseen", range(20, 40), range(2), side=8)
    linear_model(folder)
    pixel_model(folder, (8, 8))
    pixel_model(folder, (8, 8), "Neg")
    body = "p = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x) f = Flatten(p) y = MatMul(f, same)"
    onnx_cases.write(folder / "with_weights.onnx", body, {"same": np.eye(48)}, image="3,8,8")
    command(f"convert {folder}/with_weights.onnx --preprocessing insightface --output_dir {folder}/converted")
    command(f"export --checkpoint_dir {folder}/converted --export_type paddle --output_dir {folder}/paddle")
    return folder


@pytest.mark.parametrize(
    ("teacher", "once"), [("Identity8.onnx", False), ("paddle", False), ("converted", True)]
)
def test_the_loss_gains_the_weighted_distance(folder, teacher, once):
    """One batch holds the whole set. The teacher's embedding is the student's own 4x4 input."""
    settings = {**PLAIN, **IN_THE_STEP, "teacher_once": once, "train_num": 1, "lr": 0}
    taught = distil(folder, teacher + "-run", teacher=folder / teacher, **settings)
    images = np.stack([picture(person, shot) for person in range(4) for shot in range(3)]) / 127.5 - 1
    images = images.transpose(0, 3, 1, 2)
    (student,) = onnxruntime.InferenceSession(folder / "linear.onnx").run(None, {"x": images.astype("f")})
    cosine = (unit(student.astype(float)) * unit(images.reshape(12, -1))).sum(1).mean()
    (record,) = metrics(taught.parent)
    assert record["teacher_cosine"] == pytest.approx(cosine, abs=1e-4 if once else 1e-6)
    if teacher == "Identity8.onnx":
        lighter = distil(folder, "lighter", teacher=folder / teacher, **settings | {"teacher_weight": 4})
        assert record["loss"] - metrics(lighter.parent)[0]["loss"] == pytest.approx(
            60 * (1 - cosine), abs=1e-4
        )


@pytest.mark.parametrize("once", [False, True])
def test_a_resume_is_exact_and_refuses_another_teacher(folder, once):
    settings = {"teacher": folder / "Identity8.onnx", "embedding_size": 6, "save_interval_step": 2}
    whole = distil(folder, f"whole-{once}", teacher_once=once, **settings)
    middle = {"resume": True, "checkpoint_dir": whole.with_name("step-00000002"), "teacher_once": once}
    assert_same_weights(whole, distil(folder, f"resumed-{once}", **middle))
    with pytest.raises(UserError, match="had another model"):
        distil(folder, "other", **middle, teacher=folder / "Neg8.onnx")
    # The projection to the teacher's size is not part of the student, which therefore has its own space.
    assert plsc.load(whole).embedding_size == 6 and not open_checkpoint(whole).manifest.teacher.shares_space


def test_the_recipe_validates_where_it_can_and_resumes_a_run_that_did_not(folder):
    def run(output, **settings):
        start = {"pretrained": folder / "linear.onnx", "teacher": folder / "Identity8.onnx", "train_num": 2}
        plsc.train("distill", output=folder / output, **USUAL | start | settings)
        return metrics(folder / output)[-1].get("validation", {})

    assert "held_out" in run("validated", data_dir=folder / "unseen")
    assert not run("few", data_dir=write_people(folder / "three", range(3), range(4), side=8))
    assert not run("unvalidated", data_dir=folder / "unseen", holdout_share=0)
    assert not run("unvalidated", data_dir=folder / "unseen", resume=True, train_num=3)


def test_the_recipe_needs_a_teacher(folder):
    with pytest.raises(UserError, match="give --teacher"):
        distil(folder, "alone")


@pytest.fixture(scope="module")
def student(folder):
    """Trained on two ranks, on images without labels."""
    flags = {
        **USUAL,
        **PLAIN,
        **IN_THE_STEP,
        "data_dir": folder / "flat",
        "pretrained": folder / "linear.onnx",
    }
    flags |= {"teacher": folder / "Identity8.onnx", "output": folder / "student", "train_num": 100, "lr": 40}
    flags["log_interval_step"] = 10
    words = [f"--{name}={value}" for name, value in flags.items()]
    launch(2, "tools/train.py", "--config_file=distill", *words, log_dir=folder / "logs")
    command(f"export --checkpoint_dir {folder}/student --export_type onnx --output_dir {folder}/exported")
    return folder / "exported"


@pytest.mark.system
def test_a_student_searches_its_teachers_gallery_and_no_other(folder, student, capsys):
    assert metrics(folder / "student")[-1]["teacher_cosine"] > 0.9
    for name in ("Identity8", "Neg8"):
        model = f"--model {folder}/{name}.onnx"
        command(f"gallery add {model} --gallery {folder}/{name}.npz --image_path {folder}/unseen")
    search = f"search --model {student} --image_path {folder}/unseen --output {folder}/found.csv --gallery"
    command(f"{search} {folder}/Identity8.npz")
    assert "--gallery_model" in capsys.readouterr().err
    assert np.mean([f"/{row['identity']}/" in row["image"] for row in table(folder / "found.csv")]) > 0.9
    command(f"{search} {folder}/Neg8.npz", 2)
    command(f"{search} {folder}/Identity8.npz {folder}/unseen", 2)
    assert "search it separately" in capsys.readouterr().err

    gallery = plsc.Gallery.load(folder / "Identity8.npz", plsc.load(student))
    with pytest.raises(UserError, match="second gallery"):
        gallery.add("new", [picture(99)])
    gallery.remove("p20")
    gallery.save(folder / "Identity8.npz")
    assert (
        len(plsc.Gallery.load(folder / "Identity8.npz", plsc.load(folder / "Identity8.onnx")).identities)
        == 19
    )


def test_each_kind_of_set_is_scored_across_two_models(tmp_path, capsys):
    """The old model's embeddings are the new one's after a function, so the three scores differ."""
    people = range(30)
    looks = {"noise": 50}
    write_people(tmp_path / "classes", people, range(2), **looks)
    write_people(tmp_path / "ranked/gallery", people, [0], **looks)
    write_people(tmp_path / "ranked/probe", people, [1], **looks)
    pairs = [(a, (a + step) % 30) for a in people for step in (0, 1)]
    lines = [f"classes/p{a}/0.png classes/p{b}/1.png {int(a == b)}" for a, b in pairs]
    (tmp_path / "pairs.txt").write_text("\n".join(lines))
    new = pixel_model(tmp_path)
    old = pixel_model(tmp_path, first_op="Sigmoid")
    found = printed_json(
        f"validation --model {new} --gallery_model {old} --mirror False --data_dir {tmp_path} "
        "--val_targets classes,ranked,pairs --fars 0.1",
        capsys,
    )
    pixels = np.array([[picture(person, shot, **looks) for shot in (0, 1)] for person in people])
    pixels = pixels.reshape(60, -1) / 127.5 - 1
    rows = {"new": unit(pixels), "old": unit(1 / (1 + np.exp(-pixels)))}
    for ending, probes, gallery in (
        ("", "new", "old"),
        (", old against old", "old", "old"),
        (", new against new", "new", "new"),
    ):
        scores = rows[probes] @ rows[gallery].T
        crossed = scores[1::2, ::2]
        assert found[f"ranked{ending}"]["map"] == pytest.approx(
            (1 / (crossed >= crossed.diagonal()[:, None]).sum(1)).mean()
        )
        strangers = np.sort([crossed[b, a] for a, b in pairs if a != b])
        assert found[f"pairs{ending}"]["tar@0.1"] == pytest.approx(
            (crossed.diagonal() > strangers[-4]).mean()
        )
        np.fill_diagonal(scores, -2)
        ranks = (scores >= scores[np.arange(60), np.arange(60) ^ 1, None]).sum(1)
        assert found[f"classes{ending}"]["map"] == pytest.approx((1 / ranks).mean())


def test_a_student_that_crops_unlike_its_teacher_is_refused(folder):
    with pytest.raises(plsc.UserError, match="Give --resize_mode stretch --crop_share 1,"):
        distil(folder, "cropping", teacher=folder / "converted", resize_mode="crop")


@pytest.mark.system
def test_a_space_is_shared_through_generations_and_only_once_it_is_learnt(folder, student):
    gallery = plsc.Gallery(plsc.load(folder / "Identity8.onnx", mirror=False))
    for person in range(20, 40):
        gallery.add(str(person), [picture(person, 0, 8)])
    file = folder / "first-teacher.npz"
    gallery.save(file)
    settings = {
        **PLAIN,
        **IN_THE_STEP,
        "data_dir": folder / "flat",
        "teacher": student,
        "log_interval_step": 50,
    }
    second = plsc.load(distil(folder, "second", **settings, train_num=100, lr=20))
    matches = plsc.Gallery.load(file, second).search([picture(person, 1, 8) for person in range(20, 40)])
    assert np.mean([each[0].identity == str(20 + at) for at, each in enumerate(matches)]) > 0.7
    with pytest.raises(UserError, match="another model"):
        plsc.Gallery.load(file, plsc.load(distil(folder, "idle", **settings, lr=0)))


@pytest.mark.parametrize(
    ("teacher", "once"), [("converted", "False"), ("paddle", "False"), ("converted", "True")]
)
def test_a_benchmark_times_the_pretrained_network_with_its_teacher(folder, monkeypatch, teacher, once):
    outcomes = []
    outcome = TrainingProgram.outcome

    def recording(program):
        outcomes.append(outcome(program))
        return outcomes[-1]

    monkeypatch.setattr(TrainingProgram, "outcome", recording)
    monkeypatch.chdir(folder.parent)
    flags = {"pretrained": "converted", "teacher": teacher, "teacher_once": once, "fp16": "False"}
    flags |= {"use_synthetic_dataset": "True", "num_classes": "20", "batch_size": "4"}
    result = time_recipe("finetune", Layers.read("finetune", flags), 0.01, folder)
    assert result.backbone == "OnnxNet"
    assert result.settings["optimizer"] == "adamw"
    # The student is the teacher. Stored targets are noise.
    assert (outcomes[0].health["teacher_cosine"] == pytest.approx(1)) == (once == "False")
