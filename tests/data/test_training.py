import pytest

from plsc.checkpoint import open_checkpoint
from plsc.commands import run
from tests.data.samples import write_files, write_tree
from tests.training.runs import TINY, assert_same_weights, history, train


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
