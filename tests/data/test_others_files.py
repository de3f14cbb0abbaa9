"""Lists, folders and photos as other tools and phones write them."""

import io
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from plsc.data import BrokenImage, Hints, dataset, decode_image, open_dataset
from plsc.data.opening import refuse_unused
from plsc.data.validation_sets import open_validation_set
from plsc.errors import UserError
from tests.data.samples import contents, encode, noise, write_files, write_rec, write_tree

ROWS = [("n1/a.png", 1), ("n2/b.png", 2), ("n1/c.png", 1), ("n2/d.png", 2), ("n2/e.png", 2)]


def listed(root, line, name="list.txt", **options):
    write_files(root, [path for path, _ in ROWS])
    (root / name).write_text("".join(line.format(*row, n=n, odd=n // 3) + "\n" for n, row in enumerate(ROWS)))
    return open_dataset(root / name, hints=Hints(**options))


def grouping(found):
    return [[image for name, image in contents(found) if name == label] for label in found.class_names]


GROUPS = [[encode(noise(seed)) for seed in seeds] for seeds in ([0, 2], [1, 3, 4])]


@pytest.mark.parametrize("gap", ["\t", " ", ","])
@pytest.mark.parametrize(
    "line",
    [
        "{}|{}|c{odd}",
        "{}|who{}|cam{odd}",
        "{n}|{1}.000000|{0}",
        "{n:e}|{1:e}|{0}",
        "1|{}|{}",
        "1|{}|{}|3|4|90|99|30.5|41.5",
        "{}|{}|{n}",
        "{}|who{}|{n}",
        "{}",
    ],
)
def test_lists_without_a_header(tmp_path, line, gap):
    assert grouping(listed(tmp_path, line.replace("|", gap))) == GROUPS


@pytest.mark.parametrize(
    ("line", "column"),
    [
        ("{} {} {odd}", 2),
        ("{0}\t{odd}\t{1}", 3),
        ("{1},{odd},{0}", 1),
        ("{0} {n} {1}", 3),
        ("{} {} 0.9", 2),
    ],
)
def test_two_readings_name_the_flag_that_decides(tmp_path, line, column):
    with pytest.raises(UserError, match="--label_column"):
        listed(tmp_path, line)
    assert grouping(listed(tmp_path, line, label_column=str(column), split_column="none")) == GROUPS


def test_a_name_with_a_space_needs_quotes_or_another_separator(tmp_path):
    with pytest.raises(UserError, match="needs quotes"):
        listed(tmp_path, "{} Person {}")
    for line in ('{} "Person {}"', "{}\tPerson {}"):
        assert list(listed(tmp_path, line).class_names) == ["Person 1", "Person 2"]


def test_the_whole_list_decides_whether_a_column_is_an_id(tmp_path):
    write_files(tmp_path, ["a.png"])
    (tmp_path / "label.txt").write_text("".join(f"a.png\t{n % 2}\t{n % 250}\n" for n in range(300)))
    with pytest.raises(UserError, match="--label_column 2 or 3"):
        open_dataset(tmp_path)


def test_settings_that_cannot_act_are_refused(tmp_path):
    with pytest.raises(UserError, match="there is no column 5"):
        listed(tmp_path / "a", "{}\t{}", label_column="5")
    with pytest.raises(UserError, match="class_depth is set"):
        refuse_unused(Hints(class_depth=1), listed(tmp_path / "a", "{}\t{}"))
    with pytest.raises(UserError, match="label_column is set"):
        refuse_unused(Hints(label_column="2"), open_dataset(write_tree(tmp_path / "b")))


def test_a_list_apart_from_its_images(tmp_path):
    listed(tmp_path / "train", "{}")
    file = (tmp_path / "train/list.txt").rename(tmp_path / "list.txt")
    with pytest.raises(UserError, match="the list as --label_file"):
        open_dataset(file)
    assert grouping(open_dataset(tmp_path / "train", file)) == GROUPS


def test_a_replaced_file_gets_a_new_index(tmp_path, cached_indexes):
    for label in (1, 2):
        listed(tmp_path, f"{{}} {label}")
        write_rec(tmp_path / "rec", [(1, label, b"a")])
        for file in (tmp_path / "list.txt", *tmp_path.glob("rec/*")):
            os.utime(file, (1e9, 1e9))
        assert [open_dataset(tmp_path / name).class_names[0] for name in ("list.txt", "rec")] == [
            str(label)
        ] * 2


def paired(pairs):
    names = [os.path.basename(pairs.images.describe(index)) for index in range(len(pairs.images))]
    return [(names[a], names[b], same) for (a, b), same in zip(pairs.pairs, pairs.same, strict=True)]


@pytest.mark.parametrize("gap", ["\t", " "])
def test_lfw_names_with_numbers(tmp_path, gap):
    a = "0045"
    b = "Agent 47"
    c = "2Pac"
    write_files(tmp_path / "lfw", [f"{who}/{who}_000{shot}.png" for who in (a, b, c) for shot in (1, 2)])
    rows = [(2, 1), (a, 1, 2), (c, 1, a, 2), (b, 1, 2), (a, 2, b, 1)]
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/pairs.txt").write_text("\n".join(gap.join(map(str, row)) for row in rows))
    expected = [(a, 1, a, 2), (c, 1, a, 2), (b, 1, b, 2), (a, 2, b, 1)]
    assert paired(open_validation_set(tmp_path / "lfw", str(tmp_path / "lists/pairs.txt"))) == [
        (f"{x}_000{i}.png", f"{y}_000{j}.png", x == y) for x, i, y, j in expected
    ]


def test_calfw_puts_both_kinds_in_each_fold(tmp_path):
    names = [f"Who{n // 2 if n < 20 else n}_{n}.png" for n in range(40)]
    write_files(tmp_path / "aligned images", names)
    lines = [f"{name} {n // 2 + 1 if n < 20 else 0}\n" for n, name in enumerate(names)]
    (tmp_path / "any.txt").write_text("".join(lines))
    expected = [(names[n + at], names[n + at + 1], not at) for n in range(0, 20, 2) for at in (0, 20)]
    assert paired(open_validation_set(tmp_path, "any")) == expected
    (tmp_path / "any.txt").write_text("".join(lines[1:]))
    with pytest.raises(UserError, match="takes two rows"):
        open_validation_set(tmp_path, "any", Hints(layout="calfw"))


def test_two_classes_are_not_taken_for_cplfws_pairs(tmp_path):
    names = [f"{'dog' if n < 20 else 'cat'}_{n}.png" for n in range(40)]
    file = write_files(tmp_path, names) / "pairs.txt"
    file.write_text("".join(f"{name} {int(n < 20)}\n" for n, name in enumerate(names)))
    with pytest.raises(UserError, match=r"--layout calfw.*--label_column 2"):
        open_dataset(file)
    assert open_dataset(file, hints=Hints(label_column="2")).num_classes == 2
    assert open_validation_set(tmp_path, "pairs", Hints(layout="calfw")).same.sum() == 10


def test_plsc_2_4_pairs(tmp_path):
    (write_files(tmp_path / "agedb_30", ["images/1.png", "images/2.png"]) / "label.txt").write_text(
        "images/1.png\timages/2.png\t1"
    )
    assert paired(open_validation_set(tmp_path, "agedb_30")) == [("1.png", "2.png", True)]


def test_people_with_sub_folders(tmp_path, caplog):
    write_files(
        tmp_path, ["al/v1/1.png", "al/v2/1.png", "al/3.png", "al b/1.png", "bo/v1/1.png", "bo/raw.CR2"]
    )
    with pytest.raises(UserError, match="--class_depth 1 if 'al' is one class"):
        open_dataset(tmp_path)
    grouped = open_dataset(tmp_path, hints=Hints(class_depth=1))
    assert (list(grouped.class_names), grouped.labels.tolist()) == (["al", "al b", "bo"], [0, 0, 0, 1, 2])
    assert "1 .cr2" in caplog.text


def test_sets_in_folders_of_one_name_are_told_apart(tmp_path):
    a = write_tree(tmp_path / "a/front", 2, 2)
    b = write_tree(tmp_path / "b/front", 2, 3)
    open_dataset([a, b]).class_names.save(tmp_path / "names")
    both = type(open_dataset(a).class_names).load(tmp_path / "names")
    assert re.fullmatch(r"front \(\w{8}\)/person01", both[3]) and both[3] != both[1]
    assert open_dataset(b).class_names.positions_in(both).tolist() == [2, 3]
    assert open_dataset([b, a]).class_names.positions_in(both).tolist() == [2, 3, 0, 1]
    write_tree(b, 2, 4)
    assert open_dataset([b, a]).class_names.positions_in(both).tolist() == [2, 3, 0, 1]
    with pytest.raises(UserError, match="same name"):
        open_dataset(b).class_names.positions_in(both)


@pytest.mark.parametrize("read", [1000, 1])
def test_exchanged_labels_change_the_marks(tmp_path, monkeypatch, read):
    monkeypatch.setattr(dataset, "_CONTENT_IMAGES", read)
    before = open_dataset(write_tree(tmp_path / "a", 30, 2))
    fingerprint = before.fingerprint
    marks = before.marks
    root = (tmp_path / "a").rename(tmp_path / "b")
    assert open_dataset(root).marks == marks
    (root / "person01/00.png").write_bytes(encode(noise(2, 9)))
    marks = open_dataset(root).marks
    for old, new in (("person01", "spare"), ("person02", "person01"), ("spare", "person02")):
        (root / old).rename(root / new)
    assert open_dataset(root).fingerprint == fingerprint and open_dataset(root).marks != marks


def test_a_class_count_from_another_set_draws_a_warning(tmp_path, caplog):
    open_dataset(write_tree(tmp_path), num_classes=93431)
    assert "93,431, but the data has images of 4 classes" in caplog.text


def test_avif():
    image = np.full((16, 24, 3), (200, 40, 90), np.uint8)
    np.testing.assert_allclose(decode_image(encode(image, "AVIF", quality=95)), image, atol=3)


def test_heic(monkeypatch):
    content = Path(__file__).with_name("turned.heic").read_bytes()
    pixels = decode_image(content)
    # Written as 32 wide and 16 high, red above blue, with a quarter turn to the right in its EXIF.
    assert pixels.shape == (32, 16, 3)
    np.testing.assert_allclose(pixels[16, [1, 14]], [(0, 0, 255), (255, 0, 0)], atol=8)
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(BrokenImage, match=r"plsc-static\[heic\]"):
        decode_image(content)


def test_a_jpeg_with_a_cameras_habits_is_whole_unless_it_is_cut():
    jpeg = encode(noise(0, 32), "JPEG")
    scan = jpeg.index(b"\xff\xda") + 2
    end = scan + int.from_bytes(jpeg[scan : scan + 2], "big")
    samsung = jpeg[: end - 3] + bytes(3) + jpeg[end:]
    revised = jpeg.replace(b"JFIF\0\1", b"JFIF\0\3")
    for content in (samsung + b"SEFH....SEFT", revised):
        assert np.array_equal(decode_image(content), Image.open(io.BytesIO(jpeg)))
        with pytest.raises(BrokenImage):
            decode_image(content[:-200])
