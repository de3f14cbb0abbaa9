"""Tar shards and parquet files give what a folder of the same images gives."""

import io
import json
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from plsc.data import BrokenImage, Hints, Loader, open_dataset
from plsc.errors import UserError
from tests.data.samples import contents, encode, noise, write_files

# Shuffled, with one image twice.
SAMPLES = [
    (label, encode(noise(seed % 29, 8 + seed % 29))) for seed, label in enumerate([7, 2, 30, 2, 7] * 6)
]
EXPECTED = [(str(label), image) for label, image in sorted(SAMPLES, key=lambda sample: sample[0])]


def write_tar(file, members):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w") as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return file


def write_tars(root, label=lambda value: ("cls", f"{value}\n"), image="png"):
    for number, start in enumerate((0, 17)):
        members = []
        for key, (value, content) in enumerate(SAMPLES[start : start + 17]):
            ending, text = label(value)
            members += [
                (f"./a.b/{key}.{image}", content),
                (f"./a.b/._{key}", b""),
                (f"./a.b/{key}.{ending}", text.encode()),
            ]
        write_tar(root / f"train-{number:04d}.tar", members)
    return root


def write_parquet(
    root, row=lambda label, image: {"image": {"bytes": image, "path": None}, "label": label}, **how
):
    root.mkdir(parents=True, exist_ok=True)
    for number, start in enumerate((0, 17)):
        table = pyarrow.Table.from_pylist([row(*sample) for sample in SAMPLES[start : start + 17]])
        pyarrow.parquet.write_table(table, root / f"train-{number:05d}-of-00002.parquet", **how)
    return root


@pytest.mark.parametrize(
    "form",
    [{}, {"image": "input.PNG"}, {"label": lambda value: ("json", json.dumps({"width": 8, "label": value}))}],
)
def test_tar_shards(tmp_path, form):
    assert contents(open_dataset(write_tars(tmp_path, **form))) == EXPECTED


SMALL_PAGES = {"data_page_size": 900, "write_batch_size": 2, "dictionary_pagesize_limit": 1500}


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "brotli", "zstd", "lz4"])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"row_group_size": 5, "use_dictionary": False},
        SMALL_PAGES,
        {**SMALL_PAGES, "data_page_version": "2.0", "write_page_checksum": True},
        {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}},
    ],
)
def test_parquet(tmp_path, compression, how):
    assert contents(open_dataset(write_parquet(tmp_path, compression=compression, **how))) == EXPECTED


def test_the_label_column_can_be_named(tmp_path):
    root = write_parquet(tmp_path / "p", lambda label, image: {"age": 3, "jpg": image, "who": label})
    with pytest.raises(UserError, match="give --label_column age or who"):
        open_dataset(root)
    assert contents(open_dataset(root, hints=Hints("who"))) == EXPECTED
    root = write_tars(tmp_path / "t", lambda value: ("who", str(value)))
    with pytest.raises(UserError, match="give --label_column"):
        open_dataset(root)
    assert contents(open_dataset(root, hints=Hints("who"))) == EXPECTED


def test_a_repository_with_other_splits_and_a_picture(tmp_path, caplog):
    data = write_parquet(write_files(tmp_path, ["assets/example.png"]) / "data")
    (data / "test-00000-of-00001.parquet").write_bytes(b"")
    assert contents(open_dataset(tmp_path)) == EXPECTED
    assert "of the split test" in caplog.text
    (data / "train-00001-of-00002.parquet").rename(data / "train-00001-of-00003.parquet")
    with pytest.raises(UserError, match="only 1 of these files"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("write", [write_tars, write_parquet])
def test_batches_resume_and_marks_equal_those_of_a_folder(tmp_path, write, cached_indexes):
    for number, (label, image) in enumerate(SAMPLES):
        (tmp_path / f"tree/{label}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"tree/{label}/{number:02}.png").write_bytes(image)
    tree = open_dataset(tmp_path / "tree")
    shards = open_dataset(write(tmp_path / "shards"))
    assert (shards.fingerprint, shards.marks) == (tree.fingerprint, tree.marks)
    with Loader(tree, 4, image_size=8) as plain, Loader(shards, 4, image_size=8, num_workers=1) as loader:
        expected, found = (next(each.batches(1, 8)) for each in (plain, loader))
        assert np.array_equal(found.images, expected.images) and np.array_equal(found.labels, expected.labels)


@pytest.mark.parametrize("write", [write_tars, write_parquet])
@pytest.mark.parametrize("kept", [0, 700, 1536, 5000])
def test_a_shard_that_was_cut_short(tmp_path, write, kept):
    file = max(write(tmp_path).iterdir())
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UserError, match=file.name):
        open_dataset(tmp_path)


def test_missing_parts(tmp_path):
    for members, message in (
        ([("1.png", b"x")], "KEY.cls"),
        ([("1.cls", b"1")], "expected one image"),
        ([], "no images"),
    ):
        with pytest.raises(UserError, match=message):
            open_dataset(write_tar(tmp_path / "a.tar", members))
    with pytest.raises(UserError, match="decompress"):
        open_dataset((tmp_path / "a.tar").rename(tmp_path / "a.tar.gz"))
    with pytest.raises(UserError, match=r"sample 1: .*label is missing"):
        open_dataset(
            write_parquet(tmp_path / "a", lambda label, image: {"image": image, "label": label - 2 or None})
        )
    holes = open_dataset(
        write_parquet(
            tmp_path / "b", lambda label, image: {"image": image if label > 2 else None, "label": label}
        )
    )
    with pytest.raises(BrokenImage, match="sample 1: empty"):
        holes.images.load([0], 8)


def test_two_configs_of_a_repository_are_not_merged_unasked(tmp_path):
    for config in ("people", "cars"):
        write_parquet(tmp_path / config)
    with pytest.raises(UserError, match="keep their classes apart"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, hints=Hints(layout="shards")).num_classes == 3


def test_a_tar_of_class_folders(tmp_path):
    file = write_tar(
        tmp_path / "a.tar", [(f"{label}/{at}.png", image) for at, (label, image) in enumerate(SAMPLES)]
    )
    assert contents(open_dataset(file, hints=Hints(label_column="path"))) == EXPECTED
