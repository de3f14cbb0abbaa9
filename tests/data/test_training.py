import json
import re

import pytest

from plsc.checkpoint import manifest, open_checkpoint
from plsc.commands import run
from tests.data.samples import noise, write_files, write_tree
from tests.evaluation.direct import save_image
from tests.training.runs import TINY, assert_same_weights, history, metrics, train


@pytest.fixture(autouse=True)
def class_count_from_the_data(monkeypatch, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("fp16: false\ntrain_unit: step\ndecay_boundaries: []\ncolor_jitter: 0.2\n")
    monkeypatch.setitem(TINY, "config_file", recipe)
    monkeypatch.delitem(TINY, "num_classes")


def test_a_folder_and_its_packed_rec_give_the_same_losses(tmp_path):
    tree = write_tree(tmp_path / "tree", classes=9, per_class=4)
    assert run("dataset", ["pack", str(tree), "--output_dir", str(tmp_path / "packed")]) == 0
    from_folder = train(tmp_path / "a", data_dir=tree)
    from_rec = train(tmp_path / "b", data_dir=tmp_path / "packed", num_workers=1)
    assert history(from_rec) == history(from_folder) and len(history(from_rec)) == 12
    assert_same_weights(from_rec, from_folder)
    assert list(open_checkpoint(from_rec).class_names()) == [f"person{number:02}" for number in range(9)]


def test_gapped_labels_train_past_a_broken_image_and_are_saved(tmp_path, capfd, caplog):
    root = write_files(tmp_path / "set", [f"{number}.png" for number in range(12)])
    labels = ["1000", "5.0", "0"] * 4
    (root / "label.txt").write_text("".join(f"{n}.png\t{label}\n" for n, label in enumerate(labels)))
    (root / "7.png").write_bytes((root / "7.png").read_bytes()[:60])
    output = train(tmp_path / "run", data_dir=root, sample_ratio=1)
    assert list(open_checkpoint(output).class_names()) == ["0", "5", "1000"]
    assert "label.txt line 8" in capfd.readouterr().err + caplog.text


def validating(output, status=0, **settings):
    return train(output, status, **{"do_validation_while_train": True, "train_num": 3} | settings)


def test_one_folder_trains_on_its_training_split_and_validates_on_the_other(tmp_path, capsys):
    paths = [f"{'train' if who < 9 else 'test'}/p{who}/{shot}.png" for who in range(12) for shot in range(4)]
    root = write_files(tmp_path / "faces", paths)
    (root / "test/p9/copy.png").write_bytes((root / paths[0]).read_bytes())
    validating(tmp_path / "run", data_dir=root, val_targets=root)
    said = capsys.readouterr()
    assert re.findall(r"(?:images|identities) (\d+)\n", said.out) == ["12", "3"]
    assert "1 image(s) that are trained on" in said.err


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("packed", "trained on"),
        ("pairs.txt", "trained on"),
        ("broken", "empty file"),
        ("site", "another camera"),
    ],
)
def test_a_set_that_cannot_be_scored_is_refused_before_the_first_step(target, cause, tmp_path, capsys):
    tree = write_tree(tmp_path / "tree", classes=9, per_class=4)
    assert run("dataset", ["pack", str(tree), "--output_dir", str(tmp_path / "packed")]) == 0
    (tmp_path / "pairs.txt").write_text("tree/person00/00.png tree/person01/00.png 0")
    for name in ("broken/a/0.png", "broken/a/1.png", "broken/b/0.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"" if "b/" in name else name.encode())
    (tmp_path / "broken/a/0.png").write_bytes(b"")
    for seed, part in enumerate(("query", "bounding_box_test")):
        save_image(tmp_path / f"site/{part}/0001_c1s1_000001_00.png", noise(100 + seed))
    validating(tmp_path / "run", 2, data_dir=tree, val_targets=tmp_path / target)
    assert cause in capsys.readouterr().err and not (tmp_path / "run/metrics.jsonl").exists()


def test_the_log_counts_the_held_out_images_that_are_not_scored(tmp_path, capsys):
    validating(tmp_path / "run", data_dir=write_tree(tmp_path / "tree", 6, 23), holdout_share=0.3)
    assert "6 image(s) beyond 20 a class" in capsys.readouterr().err


def test_a_held_out_class_that_is_trained_on_under_another_name_is_not_scored(tmp_path, capsys):
    tree = write_tree(tmp_path / "tree", 16, 3)
    first, *others = (
        (validating(tmp_path / "a", data_dir=tree, holdout_share=0.4) / "held_out.txt").read_text().split()
    )
    trained = min({each.name for each in tree.iterdir()} - {first, *others})
    (tree / trained / "00.png").write_bytes((tree / first / "01.png").read_bytes())
    (scored,) = metrics(validating(tmp_path / "b", data_dir=tree, holdout_share=0.4))[-1][
        "validation"
    ].values()
    assert (
        scored["identities"] == len(others) and "1 class(es) with images that are" in capsys.readouterr().err
    )
    (tree / others[1] / "00.png").write_bytes((tree / others[0] / "01.png").read_bytes())
    (scored,) = metrics(validating(tmp_path / "c", data_dir=tree, holdout_share=0.4))[-1][
        "validation"
    ].values()
    assert scored["identities"] == len(others) - 1


def as_an_earlier_release_saved_it(output):
    """It recorded neither the flags that it did not have, nor how it had read the data."""
    file = open_checkpoint(output).path / manifest.MANIFEST
    content = json.loads(file.read_text())
    del content["crc32"], content["began_in"]
    content |= {"format_version": 3, "earlier_data_rules": False}
    for name in ("layout", "split", "split_column", "camera_column", "literal_labels"):
        del content["settings"][name]
    file.write_text(json.dumps(content | {"crc32": manifest._checksum(content)}))
    (output / "settings.yaml").unlink()


@pytest.mark.system
@pytest.mark.parametrize("kind", ["categories", "test rows", "searched root"])
def test_a_run_of_an_earlier_release_resumes_on_the_images_that_it_inferred(kind, tmp_path):
    paths = [f"kind{number % 3}/{number}.png" for number in range(24)]
    root = write_files(tmp_path / "set/img", paths)
    lines = [f"{path},{number % 6},{int(number > 11)}" for number, path in enumerate(paths)]
    file = root / "all.csv" if kind != "searched root" else root.parent / "all.csv"
    file.write_text("\n".join(["image,class,test", *lines]))
    declared = {"layout": "folders"} if kind == "categories" else {"label_file": file, "split_column": "none"}
    unbroken = train(tmp_path / "unbroken", data_dir=root, sample_ratio=1, **declared)
    output = train(tmp_path / "run", data_dir=root, sample_ratio=1, train_num=4, **declared)
    as_an_earlier_release_saved_it(output)
    earlier = {"data_dir": root if kind == "categories" else file, "sample_ratio": 1}
    train(tmp_path / "new", 2, **earlier)
    for steps in (8, 12):
        train(output, resume=True, train_num=steps, **earlier)
    assert_same_weights(output, unbroken)
