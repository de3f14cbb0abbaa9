import os
import shutil
import subprocess
import sys
from unicodedata import normalize

import numpy as np
import pytest

from plsc.data import BrokenImage, ClassNames, GeneratedIdentities, Hints, find_images, open_dataset
from plsc.errors import UserError
from tests.data.samples import contents, encode, noise, write_files, write_rec, write_tree
from tests.launching import ROOT


def test_nested_folders_with_strays_and_links(tmp_path, caplog):
    images = ["Greek/beta/1.PNG", "Greek/alpha/2.png", "Greek/alpha/1.jpeg", "Latin/alpha/1.png"]
    strays = ["cover.png", "Greek/alpha/._1.png", "Greek/alpha/Thumbs.db", ".git/a.png", "__MACOSX/a/1.png"]
    root = write_files(tmp_path / "set", images + strays)
    (root / "empty").mkdir()
    (root / "Latin/loop").symlink_to(root)
    (root / "linked").symlink_to(write_files(tmp_path / "elsewhere", ["1.png"]))
    expected = [("Greek/alpha", 2), ("Greek/alpha", 1), ("Greek/beta", 0), ("Latin/alpha", 3), ("linked", 0)]
    found = open_dataset(root, hints=Hints(class_depth=2))
    assert contents(found) == [(name, encode(noise(seed))) for name, seed in expected]
    assert "left out 1 image" in caplog.text
    assert find_images(root) == sorted(root / path for path in [*images, "cover.png", "linked/1.png"])


@pytest.mark.parametrize(
    ("folders", "names", "labels"),
    [
        (["10", "2", "0"], ["0", "2", "10"], [0, 1, 2]),
        (["7", "007"], ["007"], [0, 0]),
        (["Zoë", "Zoe", normalize("NFD", "Zoë")], ["Zoe", "Zoë"], [0, 1, 1]),
        ([os.fsdecode(b"Jos\xe9"), "a\nb"], ["Jos\ufffd", "a\nb"], [0, 1]),
    ],
)
def test_folder_names(tmp_path, folders, names, labels):
    dataset = open_dataset(write_files(tmp_path, [f"{folder}/1.png" for folder in folders]))
    assert (list(dataset.class_names), dataset.labels.tolist()) == (names, labels)
    assert all(dataset.describe(index).isprintable() for index in range(len(dataset)))
    assert len(dataset.images.load(range(len(dataset)), 8)) == len(folders)


def test_unreadable_files_are_broken_images(tmp_path):
    (tmp_path / "a").mkdir()
    os.mkfifo(tmp_path / "a/0.png")
    with open(tmp_path / "a/1.png", "wb") as sparse:
        sparse.truncate(1 << 30)
    for index, message in enumerate(["0.png: empty file", "1.png: .* above the limit"]):
        with pytest.raises(BrokenImage, match=message):
            open_dataset(tmp_path).images.load([index], 8)


def test_sets_with_the_same_labels_are_kept_apart(tmp_path):
    first = write_rec(tmp_path / "first", [(1, 0, b"a"), (2, 1, b"b")])
    second = write_rec(tmp_path / "second", [(1, 1, b"c"), (2, 1, b"d")])
    dataset = open_dataset([first, second / "train.rec", write_tree(tmp_path / "third", 1, 1)])
    assert dataset.labels.tolist() == [0, 1, 2, 2, 3]
    assert contents(dataset)[1:] == [
        ("first/1", b"b"),
        ("second/1", b"c"),
        ("second/1", b"d"),
        ("third/person00", encode(noise(0))),
    ]
    assert dataset.describe(3) == f"{second}/train.rec key 2"


def test_mistakes(tmp_path):
    tree = write_tree(tmp_path / "tree")
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        (([],), "not set"),
        ((tmp_path / "gone",), "gone does not exist"),
        ((tmp_path / "empty",), "has no images"),
        ((tree / "person00",), "has images but no labels"),
        ((tree / "person00/00.png",), "is not a folder"),
        (([tree, tree / "../tree"],), "one set twice"),
        ((tree, None, 3), "num_classes is 3 but the data has 4"),
    ]:
        with pytest.raises(UserError, match=message):
            open_dataset(*arguments)
    assert open_dataset(tree, num_classes=9).num_classes == 9


def test_fingerprint_follows_the_content_not_the_place(tmp_path):
    before = open_dataset(write_tree(tmp_path / "here")).fingerprint
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    seen = [open_dataset(moved).fingerprint]
    assert seen == [before]
    for change in (
        lambda: (moved / "person00/00.png").write_bytes(encode(noise(99))),
        lambda: (moved / "person03").rename(moved / "person04"),
        lambda: (moved / "person04/04.png").unlink(),
    ):
        change()
        seen.append(open_dataset(moved).fingerprint)
    assert len(set(seen)) == 4


def names(**sets):
    return ClassNames(tuple((name, np.array(labels)) for name, labels in sets.items()))


@pytest.mark.parametrize(
    ("new", "old", "positions"),
    [
        (names(a=[b"al", b"bo", b"zed"]), names(b=[b"abe", b"bo", b"cy"]), [-1, 1, -1]),
        (names(a=[1, 5, 1000]), ClassNames.of("b", range(6)), [1, 5, -1]),
        (names(a=[b"10", b"2", b"x"]), names(b=[2, 3, 10]), [2, 0, -1]),
        (names(a=[0, 1], b=[0, 1]), names(b=[1, 2]), [-1, -1, -1, 0]),
        (names(a=[0], b=[b"x"]), names(b=[b"w", b"x"], a=[0]), [2, 1]),
    ],
)
def test_names_find_shared_classes_after_a_save(tmp_path, new, old, positions):
    old.save(tmp_path / "names")
    loaded = ClassNames.load(tmp_path / "names")
    assert list(loaded) == list(old)
    assert new.positions_in(loaded).tolist() == positions


def test_names_of_millions_of_numbered_classes_take_no_room(tmp_path):
    ClassNames.of("set", np.arange(16_000_000)).save(tmp_path / "names")
    assert (tmp_path / "names").stat().st_size < 200
    assert ClassNames.load(tmp_path / "names")[15_999_999] == "15999999"
    (tmp_path / "names").write_bytes(b"damaged")
    with pytest.raises(UserError, match="cannot read the class names"):
        ClassNames.load(tmp_path / "names")


def test_generated_images_depend_on_identity_and_view_alone():
    few = GeneratedIdentities(3, 4)
    many = GeneratedIdentities(10**12, 5)
    assert few.labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert many.labels_of(np.array([len(many) - 1])).tolist() == [10**12 - 1]
    np.testing.assert_array_equal(few.images.load(range(12), 33)[[9, 2]], many.images.load([11, 2], 33))
    assert len(np.unique(few.images.load(range(12), 33), axis=0)) == 12


@pytest.mark.system
def test_paddle_is_not_imported():
    code = "import sys, plsc.commands.dataset; sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
