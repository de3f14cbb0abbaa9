"""What the files leave open is asked, and the flag that the question names then works."""

import json

import numpy as np
import pytest

from plsc.commands import run
from plsc.data import Hints, open_dataset
from plsc.data.validation_sets import open_validation_set
from plsc.errors import UserError
from plsc.evaluation import Options, open_target
from tests.data.samples import write_files
from tests.evaluation import direct


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def people(pattern, who=range(4), shots=3):
    return [(pattern.format(who=each, shot=shot), each) for each in who for shot in range(shots)]


def write(root, rows, **lists):
    write_files(root, [path for path, _ in rows])
    for name, lines in lists.items():
        (root / f"{name}.txt").write_text("\n".join(lines))


def categories_beside_a_list(root):
    rows = people("kind{shot}/{who}.png")
    write(root, rows, products=[f"{path} {who}" for path, who in rows])


def names_without_endings_beside_folders(root):
    rows = people("p{who}/{shot}.png")
    write(root, rows, train=[path.removesuffix(".png") for path, _ in rows])


def a_list_that_is_not_utf8(root):
    write(root, people("p{who}/{shot}.png"))
    (root / "names.csv").write_text(
        "".join(f"{path},Zoë\n" for path, _ in people("p{who}/{shot}.png")), "utf-16"
    )


def a_second_column_of_splits(root):
    rows = people("p{who}/{shot}.png", range(6))
    write(root, rows, label=[f"{path} {'train' if who < 4 else 'test'}" for path, who in rows])


def a_lone_column_across_the_folders(root):
    rows = people("p{who}/{shot}.png")
    write(
        root, rows, label=["path,photographer", *(f"{path},n{at % 2}" for at, (path, _) in enumerate(rows))]
    )


def folders_with_a_splits_word(root):
    write(root, people("TrainSet/p{who}/{shot}.png") + people("TestSet/p{who}/{shot}.png", range(4, 6)))


def names_that_start_with_dates(root):
    write(root, people("2024011{who}_C1_{shot}.png"))


def a_column_of_another_name(root):
    rows = people("img/{who}_{shot}.png", range(6))
    write(root, rows, label=["image,class,test", *(f"{path},{who},{int(who > 3)}" for path, who in rows)])


def an_unknown_split(root):
    rows = people("img/{who}_{shot}.png", range(6))
    lines = [f"{path},{who},{'train' if who < 4 else 'unseen'}" for path, who in rows]
    write(root, rows, label=["image,class,split", *lines])


def splits_in_a_lists_paths(root):
    rows = people("train/{who}_{shot}.png") + people("test/{who}_{shot}.png", range(4, 6))
    write(root, rows, label=[f"{path} {who}" for path, who in rows])


def mostly_loose_images(root):
    write(root, people("p{who}/{shot}.png") + people("{who}_{shot}.png", range(9)))


def folders_of_cameras(root):
    write(root, people("view{shot}/000{who}_c{shot}s1_000001_00.png"))


def photos_for_face2rec(root):
    rows = people("img/{who}_{shot}.png")
    write(root, rows, label=[f"0\t{path}\t{who}" for path, who in rows])


@pytest.mark.parametrize(
    ("write_set", "question", "answer"),
    [
        (categories_beside_a_list, "set/products.txt", "--label_file set/products.txt"),
        (names_without_endings_beside_folders, "set/train.txt", "--label_file train.txt"),
        (a_list_that_is_not_utf8, "lists images", "--layout folders"),
        (a_lone_column_across_the_folders, "--label_column path", "--label_column path --split_column none"),
        (a_second_column_of_splits, "--split_column 2", "--split_column 2"),
        (folders_with_a_splits_word, "TestSet, TrainSet", "--split TrainSet"),
        (names_that_start_with_dates, "may be a date", "--camera_column path"),
        (a_column_of_another_name, "--split_column test with --split", "--split_column test --split 0"),
        (an_unknown_split, "train, unseen", "--split train"),
        (splits_in_a_lists_paths, "--split_column path", "--split_column path"),
        (mostly_loose_images, "--layout folders", "--layout folders"),
        (folders_of_cameras, "--camera_column path", "--camera_column path"),
        (photos_for_face2rec, "--landmarks", "--label_column 3"),
    ],
)
def test_a_question_is_one_line_and_its_answer_works(write_set, question, answer, tmp_path, capsys):
    write_set(tmp_path / "set")
    assert run("dataset", ["inspect", "set"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert question in line
    assert run("dataset", ["inspect", "set", "--json", *answer.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["images"], report["classes"]) == (12, 4)


def test_notes_pairs_and_landmarks_beside_the_folders_raise_none(tmp_path):
    rows = people("p{who}/{shot}.png")
    notes = ["Four people.", "The first is in p0/0.png", "Do not share."]
    points = [f"{path} {' '.join('1' * 10)}" for path, _ in rows]
    write(tmp_path, rows, readme=notes, checks=["p0/0.png p0/1.png 1"], points=points)
    assert len(open_dataset(tmp_path)) == 12


def test_kaggles_ids_are_read_from_the_folder_that_the_question_names(tmp_path):
    write(tmp_path, people("photos/{who}{shot}.png", range(1, 5)))
    (tmp_path / "labels.csv").write_text(
        "id,breed\n" + "\n".join(f"{who}{shot},{10 + who % 2}" for who in range(1, 5) for shot in range(3))
    )
    with pytest.raises(
        UserError, match=f"give {tmp_path}/photos as the dataset, with --label_file {tmp_path}/labels.csv"
    ):
        open_dataset(tmp_path)
    found = open_dataset("photos", "labels.csv")
    assert (len(found), list(found.class_names)) == (12, ["10", "11"]) and found.images.path(0).endswith(
        "/20.png"
    )


def test_hugging_faces_image_folders(tmp_path):
    for split, who in (("train", range(4)), ("test", range(4, 6))):
        rows = people("{who}_{shot}.png", who)
        write(tmp_path / split, rows)
        (tmp_path / split / "metadata.csv").write_text(
            "file_name,label\n" + "\n".join(f"{a},{b}" for a, b in rows)
        )
    assert open_dataset(tmp_path).num_classes == 4 and scores(".")["identities"] == 2
    assert len(open_dataset(tmp_path, hints=Hints(split=("train", "test")))) == 18


def test_a_label_that_starts_like_a_comment_is_not_dropped(tmp_path):
    rows = people("{who}_{shot}.png")
    lines = [f"#n{who},{path}" if who == 2 else f"n{who},{path}" for path, who in rows]
    write(tmp_path, rows, label=["label,path", *lines])
    with pytest.raises(UserError, match="a row or a comment"):
        open_dataset(tmp_path)


def test_a_pair_list_has_splits_too(tmp_path):
    write(tmp_path, people("{who}_{shot}.png"))
    lines = [
        f"0_0.png,{who}_1.png,{int(not who)},{split}"
        for split in ("train", "train", "test")
        for who in range(4)
    ]
    for heading, flags in (("split", {}), ("part", {"split_column": "part"})):
        (tmp_path / "all.csv").write_text("\n".join([f"a,b,label,{heading}", *lines]))
        assert len(open_validation_set(None, "all.csv", Hints(**flags)).same) == 4
    with pytest.raises(UserError, match="--split_column 4"):
        open_validation_set(None, "all.csv")
    (tmp_path / "all.csv").write_text("a,b,is_different\n0_0.png,1_0.png,1")
    with pytest.raises(UserError, match="must be 1 for the same"):
        open_validation_set(None, "all.csv")


def test_lists_of_one_folder_share_their_classes_or_are_asked_about(tmp_path):
    lines = [f"{path} {who}" for path, who in people("p{who}/{shot}.png")]
    write(tmp_path, people("p{who}/{shot}.png"), first=lines[::2], second=lines[1::2])
    with pytest.raises(UserError, match=r"kept apart.*--label_file"):
        open_dataset(["first.txt", "second.txt"])
    joined = open_dataset(tmp_path, ["first.txt", "second.txt"])
    assert (len(joined), joined.num_classes) == (12, 4) and "second.txt line 1" in joined.describe(2)


def test_a_split_that_the_data_lacks_is_refused(tmp_path):
    write(tmp_path, people("p{who}/{shot}.png"))
    with pytest.raises(UserError, match="has no splits"):
        open_dataset(tmp_path, hints=Hints(split=("test",)))


def write_two_cameras(root, name):
    """Six people with a query from camera 1. Three look entirely different in camera 2, so rank-1 is 0.5."""
    rows = []
    for who, views in enumerate(direct.noisy_views(6, 3, 8, noise=3)):
        for shot, (part, camera) in enumerate([("query", 1), ("gallery", 1), ("gallery", 2)]):
            path = "img/" + name.format(who=who + 1, camera=camera, shot=shot)
            direct.save_image(root / path, 255 - views[shot] if camera == 2 and who > 2 else views[shot])
            rows.append((path, who + 1, camera, part))
    return rows


def scores(name, **hints):
    return open_target(None, name, Hints(**hints)).evaluate(direct.Projection(), Options(False)).summary


@pytest.mark.parametrize(
    ("name", "line", "flags"),
    [
        ("{who:04d}_c{camera}_f{shot:07d}.png", "{1},{0}", {}),
        ("{who:04d}_{shot:03d}_{camera:02d}_0303noon_0001_0.png", "{} {}", {}),
        ("{who}-{shot}-cam{camera}.png", "{} {}", {"camera_column": "path"}),
        ("{who}_{shot}.png", "{} {} {}", {"label_column": "2", "camera_column": "3"}),
    ],
)
def test_no_list_loses_its_cameras(name, line, flags, tmp_path):
    rows = write_two_cameras(tmp_path / "site", name)
    for part in ("query", "gallery"):
        (tmp_path / f"site/{part}.txt").write_text(
            "\n".join(line.format(*row) for row in rows if row[3] == part)
        )
    if flags:
        with pytest.raises(UserError, match="--camera_column"):
            scores("site", **flags | {"camera_column": None})
    assert scores("site", **flags).items() >= {"rank1": 0.5, "cameras": 2}.items()
    assert scores("site", **flags | {"camera_column": "none", "split_column": "none"})["rank1"] == 1


def test_an_image_that_is_a_query_and_in_the_gallery_does_not_find_itself(tmp_path):
    rows = write_two_cameras(tmp_path, "{who}_{shot}.png")
    lines = [f"{who},{path},validation,{camera == 2},True" for path, who, camera, _ in rows]
    (tmp_path / "all.csv").write_text("\n".join(["label,path,split,is_query,is_gallery", *lines]))
    found = scores("all.csv")
    assert found["rank1"] == 0.5 and "cameras" not in found


def test_validation_never_takes_the_training_split_unasked(tmp_path):
    write(tmp_path / "a", people("train/p{who}/{shot}.png") + people("test/p{who}/{shot}.png", range(4, 6)))
    write(tmp_path / "b", people("train/p{who}/{shot}.png"))
    assert scores("a")["identities"] == 2
    with pytest.raises(UserError, match="holds the split train; give --split"):
        scores("b")
    assert scores("b", split=("train",))["identities"] == 4


def test_an_image_that_is_listed_twice_is_scored_once(tmp_path, caplog):
    rows = people("p{who}/{shot}.png")
    lines = [f"{path} {who}" for path, who in rows]
    write(tmp_path, rows, once=lines, twice=lines * 2, alone=lines[::3] * 2)
    np.testing.assert_equal(scores("twice.txt"), scores("once.txt"))
    assert "12 repeat(s)" in caplog.text
    with pytest.raises(UserError, match="would find themselves"):
        scores("alone.txt")
