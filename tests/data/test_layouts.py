"""A set reads back as the same images and classes from every layout, or is refused with the flag to give."""

import csv
import io
import json
import tarfile
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plsc.data import Hints, open_dataset
from plsc.data.opening import why_not_for_training
from plsc.data.packing import pack_dataset
from plsc.data.splits import words_in
from plsc.errors import UserError
from tests.data.samples import contents, encode, noise, write_files


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLSC_CACHE_DIR", str(tmp_path / "cache"))


def files(root, samples, pattern="img/{number} a.png"):
    rows = [(pattern.format(number=number, label=label), label) for number, (label, _) in enumerate(samples)]
    for (path, _), (_, image) in zip(rows, samples, strict=True):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(image)
    return rows


def folders(root, samples):
    files(root, samples, "{label}/{number}.png")


def split_folders(root, samples):
    files(root, samples, "train/{label}/{number}.png")
    files(root, samples[:1], "val/{label}/{number}.png")


def nested_folders(root, samples):
    files(root, samples, "{label}/video{number}/0.png")
    return Hints(class_depth=1)


def tabs(root, samples):
    (root / "label.txt").write_text("".join(f"{path}\t{label}\n" for path, label in files(root, samples)))


def spreadsheet(root, samples):
    rows = [(n, label, "a; b", path, "train") for n, (path, label) in enumerate(files(root, samples))]
    with open(root / "label.txt", "w", encoding="utf-8-sig", newline="") as file:
        header = ("no", "Label", "note", "file", "split")
        csv.writer(file, delimiter=";").writerows([header, *rows, (*rows[0][:4], "test")])


def unnamed_columns(root, samples):
    lines = [f'"{path}" town{n % 2} "{label}" calm\n' for n, (path, label) in enumerate(files(root, samples))]
    (root / "label.txt").write_text("".join(lines))
    return Hints(label_column="3", split_column="none")


def tar_of(samples, key="{number}", image_ending="png"):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for number, (label, image) in enumerate(samples):
            for ending, content in ((image_ending, image), ("cls", label.encode())):
                entry = tarfile.TarInfo(f"{key.format(number=number)}.{ending}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def tar_shards(root, samples):
    for name, part in (("train-000", samples[:1]), ("train-001", samples[1:]), ("test-000", samples[:1])):
        (root / f"{name}.tar").write_bytes(tar_of(part))


def joined_tars_with_one_key(root, samples):
    (root / "all.tar").write_bytes(tar_of(samples[:1], "x") + tar_of(samples[1:], "x"))


def parquet_with_class_labels(root, samples):
    names = sorted({label for label, _ in samples}, reverse=True)
    rows = [{"image": {"bytes": image, "path": "x"}, "label": names.index(label)} for label, image in samples]
    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = pyarrow.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(features)})
    pyarrow.parquet.write_table(table, root / "train.parquet")


def partitioned_parquet(root, samples):
    rows = [
        {"image": image, "file_name": f"{n}.png", "label": label} for n, (label, image) in enumerate(samples)
    ]
    pyarrow.parquet.write_to_dataset(pyarrow.Table.from_pylist(rows), root, partition_cols=["label"])


def parquet_of_paths(root, samples):
    rows = [{"image": path, "label": label} for path, label in files(root, samples)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / "set.parquet")
    return Hints(layout="shards")


def packed(root, samples):
    folders(root / "source", samples)
    pack_dataset(open_dataset(root / "source"), root, 0)


LAYOUTS = [
    *(folders, split_folders, nested_folders, tabs, spreadsheet, unnamed_columns, packed),
    *(tar_shards, joined_tars_with_one_key, parquet_with_class_labels, partitioned_parquet, parquet_of_paths),
]
NAMES = st.from_regex(r"[A-Zé王][a-z_]{1,5}( [A-Z][a-z]{1,3})?[0-9]", fullmatch=True)
NUMBERS = st.integers(0, 10**6).map(str)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.one_of(st.lists(each, min_size=2, max_size=5, unique=True) for each in (NAMES, NUMBERS)), st.data())
def test_any_set_reads_back_from_any_layout(layout, names, data):
    labels = data.draw(st.permutations(names + data.draw(st.lists(st.sampled_from(names), max_size=6))))
    samples = [(label, encode(noise(number))) for number, label in enumerate(labels)]
    with tempfile.TemporaryDirectory() as root:
        hints = layout(Path(root), samples) or Hints()
        assert sorted(contents(open_dataset(root, hints=hints))) == sorted(samples)


SAMPLES = [(label, encode(noise(number))) for number, label in enumerate(["ann", "bo", "bo", "cy", "cy"])]


@pytest.mark.parametrize(
    ("layout", "flag"), [(nested_folders, "--class_depth 1"), (unnamed_columns, "--label_column")]
)
def test_what_could_mean_two_things_names_the_flag(layout, flag, tmp_path):
    layout(tmp_path, SAMPLES)
    with pytest.raises(UserError, match=flag):
        open_dataset(tmp_path)


@pytest.mark.parametrize("layout", [split_folders, spreadsheet, tar_shards])
def test_other_splits_are_counted_as_left_out(layout, tmp_path):
    layout(tmp_path, SAMPLES)
    (note,) = open_dataset(tmp_path).left_out
    assert note.startswith("1 ") and note.endswith(("split val", "split test"))


def test_a_split_is_a_whole_word_that_tells_the_files_apart(tmp_path):
    for name, part in (("training_set-val-000", SAMPLES[:1]), ("training_set-train-000", SAMPLES[1:])):
        (tmp_path / f"{name}.tar").write_bytes(tar_of(part))
    assert len(open_dataset(tmp_path)) == 4
    write_files(tmp_path / "people", ["trainor/0.png", "valerie/0.png", "contest/0.png"])
    assert open_dataset(tmp_path / "people").num_classes == 3


def test_padding_makes_no_other_class(tmp_path):
    write_files(tmp_path, ["0998/a.png", "998/b.png", "7/c.png"])
    (tmp_path / "list.txt").write_text("0998/a.png 0998\n998/b.png 998\n7/c.png 007\n")
    tree = open_dataset(tmp_path, hints=Hints(layout="folders"))
    listed = open_dataset(tmp_path / "list.txt")
    assert tree.num_classes == listed.num_classes == 2
    assert (listed.class_names.positions_in(tree.class_names) >= 0).all()


def with_a_hole(content):
    return content[:2048] + bytes(3072) + content[5120:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (with_a_hole(tar_of(SAMPLES)), "damaged"),
        (tar_of(SAMPLES)[:4096], "cut short"),
        (tar_of(SAMPLES, image_ending="jxl"), "jxl"),
    ],
    ids=["hole", "cut between samples", "unknown kind of image"],
)
def test_no_sample_of_a_tar_vanishes(content, cause, tmp_path):
    (tmp_path / "0.tar").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        open_dataset(tmp_path)


def test_running_numbers_are_no_labels_to_train_on(tmp_path):
    rows = files(tmp_path, SAMPLES, "{label}/{number}.png")
    (tmp_path / "images.txt").write_text("".join(f"{n} {path}\n" for n, (path, _) in enumerate(rows, 1)))
    assert "only one image" in why_not_for_training(open_dataset(tmp_path / "images.txt"))


def test_a_splits_word_counts_in_a_compound():
    names = ("trainset-000", "testdata", "valimages", "contest", "valerie", "trainers")
    assert [words_in(name) for name in names] == [["train"], ["test"], ["val"], [], [], []]
