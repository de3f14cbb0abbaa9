import json
import os
import pickle

import numpy as np
import pytest
from PIL import Image

from plsc.commands import run
from plsc.data import open_dataset
from plsc.data.dataset import StoredDataset
from plsc.data.images.decoding import resize
from plsc.data.names import ClassNames
from plsc.data.packing import pack_dataset
from plsc.errors import UserError
from tests.data.samples import MAGIC, contents, encode, noise, record, write_files, write_rec, write_tree


def dataset_command(*arguments):
    return run("dataset", list(map(str, arguments)))


def test_inspect(tmp_path, capsys):
    tree = write_tree(tmp_path / "tree", 3, 4)
    (tree / "person00/01.png").write_bytes(b"<html>")
    (tree / "person02/wide.png").write_bytes(encode(noise(0)[:5]))
    assert dataset_command("inspect", tree, "--json", "--contact_sheet", tmp_path / "sheet.png") == 0
    assert json.loads(capsys.readouterr().out) == {
        "images": 13,
        "classes": 3,
        "images_per_class": {"min": 4, "median": 4, "max": 5},
        "left_out": [],
        "checked": 13,
        "sizes": {"8x8": 11, "8x5": 1},
        "broken": 1,
        "broken_images": [f"{tree}/person00/01.png: not an image"],
    }
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    assert sheet.shape == (240, 400, 3) and (sheet[1:79, 81:159] == (255, 0, 0)).all()
    np.testing.assert_array_equal(sheet[81:159, 1:79], resize(noise(4), 78))
    assert dataset_command("inspect", tree, "--sample", 7) == 0
    text = capsys.readouterr().out
    assert "checked           7" in text and "01.png: not an image" in text


def test_pack_writes_the_insightface_layout(tmp_path):
    images = [encode(noise(seed)[:5]) + MAGIC * seed for seed in range(3)]
    source = write_rec(tmp_path / "source", [(7, 1, images[2]), (8, 0, images[0]), (9, 0, images[1])])
    assert dataset_command("pack", source, "--output_dir", tmp_path / "packed") == 0
    records = [(1, 0, images[0]), (2, 0, images[1]), (3, 1, images[2])]
    expected = write_rec(
        tmp_path / "expected", [*records, (4, [1, 3], b""), (5, [3, 4], b""), (0, [4, 6], b"")]
    )
    (expected / "property").write_text("2,5,8\n")
    assert {file.name: file.read_bytes() for file in (tmp_path / "packed").iterdir()} == {
        file.name: file.read_bytes() for file in expected.iterdir()
    }


def test_packed_sets_equal_their_sources(tmp_path):
    listed = write_files(tmp_path / "listed", ["0.png", "1.png", "2.png"])
    (listed / "label.txt").write_text("0.png 99999999999\n1.png 5\n2.png 99999999999\n")
    for number, sources in enumerate([[listed], [write_tree(tmp_path / "tree"), listed]]):
        assert dataset_command("pack", *sources, "--output_dir", tmp_path / str(number)) == 0
        source = open_dataset(sources)
        packed = open_dataset(tmp_path / str(number))
        assert contents(packed) == contents(source)
        assert (packed.labels == source.labels).all() and packed.fingerprint == source.fingerprint


def test_pack_leaves_out_broken_images_and_keeps_the_class_ids(tmp_path, capsys):
    tree = write_tree(tmp_path / "tree", 3, 1)
    (tree / "person01/00.png").write_bytes(b"")
    assert dataset_command("pack", tree, "--output_dir", tmp_path / "out", "--max_broken_share", 0) == 2
    assert "person01/00.png" in capsys.readouterr().err and os.listdir(tmp_path / "out") == []
    assert dataset_command("pack", tree, "--output_dir", tmp_path / "out") == 0
    packed = open_dataset(tmp_path / "out")
    assert (packed.labels.tolist(), packed.class_names[2]) == ([0, 2], "person02")


def test_pack_refuses_labels_that_float32_cannot_hold(tmp_path):
    images = open_dataset(write_tree(tmp_path / "tree", 1, 1)).images
    dataset = StoredDataset(
        images, ClassNames.of("set", range(2**24 + 2)), np.array([1]), np.array([2**24 + 1])
    )
    with pytest.raises(UserError, match="too many for RecordIO"):
        pack_dataset(dataset, tmp_path / "out", 0)


def test_pack_and_inspect_pairs(tmp_path, capsys):
    write_files(tmp_path, ["a.png", "b.png", "c.png"])
    (tmp_path / "mine.txt").write_text("a.png b.png 1\na.png c.png 0\n")
    assert dataset_command("pack", tmp_path / "mine.txt", "--output_dir", tmp_path) == 0
    expected = ([encode(noise(seed)) for seed in (0, 1, 0, 2)], [True, False])
    assert pickle.loads((tmp_path / "mine.bin").read_bytes()) == expected
    capsys.readouterr()
    assert (
        dataset_command("inspect", tmp_path / "mine.bin", "--json", "--contact_sheet", tmp_path / "s.jpg")
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert (report["images"], report["pairs"], report["same_pairs"], report["broken"]) == (4, 2, 1, 0)


def test_mistakes_are_one_line_and_lose_nothing(tmp_path, capsys):
    tree = write_tree(tmp_path / "tree")
    taken = write_rec(tmp_path / "taken", [(1, 0, b"precious")])
    for arguments, message in [
        ((), "required"),
        (("inspect", tmp_path / "gone"), "does not exist"),
        (("inspect", tree, "--sample", 0), "--sample"),
        (("inspect", tree, "--contact_sheet", tmp_path / "sheet.xyz"), "contact_sheet"),
        (("pack", tree), "--output_dir"),
        (("pack", tree, "--output_dir", taken), "train.rec exists already"),
        (("pack", tree, "--output_dir", taken / "train.idx"), "cannot write"),
        (("pack", taken, "--output_dir", tmp_path / "out"), "nothing to pack"),
    ]:
        assert dataset_command(*arguments) == 2
        (line,) = (line for line in capsys.readouterr().err.splitlines() if ": warning: " not in line)
        assert message in line
    assert (taken / "train.rec").read_bytes() == record(1, 0, b"precious")
