import hashlib
import json
import os
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plsc.data import open_dataset
from plsc.data.formats import record_set, recordio
from plsc.errors import UserError
from tests.data.samples import MAGIC, contents, record, write_rec

MXNET_SETS = [
    "orl_insightface",
    "orl_im2rec",
    "orl_multipart",
    "omniglot_im2rec",
    "omniglot_insightface_2float",
]
seeded = settings(max_examples=120, derandomize=True, database=None, deadline=None)
images = st.lists(st.just(MAGIC) | st.binary(min_size=1, max_size=5), min_size=1, max_size=5).map(b"".join)
rows = st.lists(st.tuples(st.integers(0, 5), images), min_size=1, max_size=6)


@pytest.mark.parametrize("with_idx", [True, False])
@pytest.mark.parametrize("name", MXNET_SETS)
def test_sets_written_by_mxnet(real_data, tmp_path, monkeypatch, name, with_idx):
    monkeypatch.setenv("PLSC_CACHE_DIR", str(tmp_path / "cache"))
    folder = real_data("recordio") / name
    expected = json.loads((folder / "expected.json").read_text())
    (tmp_path / "train.rec").symlink_to(folder / "train.rec")
    dataset = open_dataset(folder if with_idx else tmp_path)
    assert (len(dataset), dataset.num_classes) == (expected["num_images"], expected["num_classes"])
    found = {}
    for index, label in enumerate(dataset.labels):
        encoded, shape = dataset.images.read_checked(index)
        digest = hashlib.sha256(encoded).hexdigest()
        found[dataset.images.keys[index]] = (int(dataset.class_names[label]), digest, list(shape))
    assert found == {
        entry["key" if with_idx else "id"]: (entry["label"][0], entry["sha256"], entry["shape"])
        for entry in expected["records"]
        if entry["kind"] == "image"
    }


@pytest.mark.parametrize("idx", [True, False])
@pytest.mark.parametrize(
    "records",
    [
        [(1, 0, b"a"), (2, 1, b"b"), (3, 0, b"c")],
        [(70, 0, b"a"), (5, 1, b"b"), (2**40, 0, b"c")],
        [(0, [0, 1], b"a"), (1, [1, 1], b"b"), (2, [0, 1], b"c")],
        [
            (1, 0, b"a"),
            (2, 1, b"b"),
            (3, 0, b"c"),
            *[(4 + n, [1 + n, 2 + n], b"") for n in range(3)],
            (0, [4, 7], b""),
        ],
        [
            (0, [2**24 + 3, 2**24 + 4], b""),
            (2**24, 0, b"a"),
            (2**24 + 1, 1, b"b"),
            (2**24 + 2, 0, b"c"),
            (2**24 + 3, [2**24, 2**24 + 3], b""),
        ],
        [(0, [2**24 + 1, 2**24 + 2], b""), (2**24 - 2, 0, b"a"), (2**24 - 1, 1, b"b"), (2**24, 0, b"c")],
    ],
    ids=[
        "from 1",
        "gaps",
        "image at key 0",
        "class in two identities",
        "bound rounds up",
        "bound rounds down",
    ],
)
def test_layouts(tmp_path, records, idx):
    dataset = open_dataset(write_rec(tmp_path, records, idx))
    assert contents(dataset) == [("0", b"a"), ("0", b"c"), ("1", b"b")]
    assert dataset.num_classes == 2


@seeded
@given(rows, st.booleans())
def test_write_then_read(rows, idx):
    for key, (label, image) in enumerate(rows):
        assert recordio.frame(recordio.image_payload(key, label, image)) == record(key, label, image)
    with tempfile.TemporaryDirectory() as folder:
        write_rec(Path(folder), [(key, *row) for key, row in enumerate(rows)], idx)
        expected = [(str(label), image) for label, image in sorted(rows, key=lambda row: row[0])]
        assert contents(open_dataset(folder)) == expected


@seeded
@given(rows, st.sampled_from(["train.rec", "train.idx", None]), st.integers(0, 10**6), st.binary(max_size=4))
def test_damage_is_refused_or_spoils_at_most_two_records(rows, target, place, patch):
    with tempfile.TemporaryDirectory() as folder:
        write_rec(Path(folder), [(key, *row) for key, row in enumerate(rows)], idx=target is not None)
        file = Path(folder, target or "train.rec")
        whole = file.read_bytes()
        place %= len(whole)
        file.write_bytes(whole[:place] + (patch and patch + whole[place + len(patch) :]))
        try:
            found = contents(open_dataset(folder))
        except UserError as error:
            assert f"{folder}/train." in str(error)
        else:
            written = {(str(label), image) for label, image in rows}
            assert len(set(found) - written) <= (2 if patch and target != "train.idx" else 0)


@pytest.mark.parametrize(
    ("label", "message"),
    [(-1, "negative"), (2.5, "whole number"), (float("nan"), "whole number"), (2**24 + 2, "above 2")],
)
def test_bad_labels_name_the_key(tmp_path, label, message):
    with pytest.raises(UserError, match=f"train.rec key 9: .*{message}"):
        open_dataset(write_rec(tmp_path, [(1, 0, b"a"), (9, label, b"b")]))


def test_label_above_num_classes_names_the_key(tmp_path):
    with pytest.raises(UserError, match="key 9: label 7 is not below num_classes"):
        open_dataset(write_rec(tmp_path, [(9, 7, b"b"), (1, 0, b"a")]), num_classes=7)


def test_writer_refuses_labels_and_never_rounds_a_bound_up():
    assert recordio.parse_payload(recordio.image_payload(1, 2**24, b"x")).label == 2**24
    with pytest.raises(recordio.BadRecord, match="cannot store"):
        recordio.image_payload(1, 2**24 + 1, b"x")
    payload = recordio.metadata_payload(0, (2**24 + 3, 2**24 - 1))
    assert struct.unpack("<2f", payload[24:]) == (2**24 + 2, 2**24 - 1)


@pytest.mark.parametrize(("idx", "place"), [(True, "key 2"), (False, "record 2 .*after key 1")])
def test_truncated_and_oversized_records(tmp_path, idx, place):
    file = write_rec(tmp_path, [(1, 0, b"abcd"), (2, 0, b"efghijkl")], idx) / "train.rec"
    whole = file.read_bytes()
    file.write_bytes(whole[:-3])
    with pytest.raises(UserError, match=f"train.rec {place}.*cut short"):
        open_dataset(tmp_path)
    file.write_bytes(whole[:40] + struct.pack("<I", 2**29 - 1) + whole[44:])
    with pytest.raises(UserError, match=f"train.rec {place}.*above the limit"):
        open_dataset(tmp_path)


def test_damaged_and_incomplete_idx(tmp_path, caplog):
    idx = write_rec(tmp_path, [(1, 0, b"abcd"), (2, 0, b"efgh")]) / "train.idx"
    for text, message in (("1\t0\r\n\r\n2\tx\r\n", "train.idx line 3"), ("1\t0\n2\t0\n", "overlaps")):
        idx.write_text(text)
        with pytest.raises(UserError, match=message):
            open_dataset(tmp_path)
    idx.write_text("1\t0\n")
    assert len(open_dataset(tmp_path)) == 1
    assert "left out 36 bytes" in caplog.text


def test_offsets_past_4_gib(tmp_path):
    offset = 5 << 30
    with open(tmp_path / "train.rec", "wb") as sparse:
        sparse.seek(offset)
        sparse.write(record(1, 3, b"far"))
    (tmp_path / "train.idx").write_text(f"1\t{offset}\n")
    assert contents(open_dataset(tmp_path)) == [("3", b"far")]
    (tmp_path / "train.rec").unlink()


def test_index_is_built_once_for_all_openers_and_never_beside_the_data(tmp_path, cached_indexes, monkeypatch):
    folder = write_rec(tmp_path / "set", [(1, 0, b"a"), (2, 1, b"b")], idx=False)
    folder.chmod(0o555)
    builds = []
    build = record_set._build_index
    monkeypatch.setattr(record_set, "_build_index", lambda *files: builds.append(1) or build(*files))
    with ThreadPoolExecutor(4) as pool:
        opened = list(pool.map(open_dataset, [folder] * 4))
    assert len(builds) == 1 and os.listdir(folder) == ["train.rec"]
    assert all(contents(dataset) == [("0", b"a"), ("1", b"b")] for dataset in opened)
    assert isinstance(opened[0].images.keys, np.memmap)

    write_rec(folder, [(1, 5, b"c")], idx=False)
    assert contents(open_dataset(folder)) == [("5", b"c")]
    (stored,) = cached_indexes.glob("**/starts.npy")
    stored.write_bytes(stored.read_bytes()[:-1])
    assert contents(open_dataset(folder)) == [("5", b"c")]
    assert len(builds) == 3


def test_unwritable_cache(tmp_path, cached_indexes, caplog):
    cached_indexes.write_text("a file in the way")
    assert contents(open_dataset(write_rec(tmp_path / "set", [(1, 0, b"a")]))) == [("0", b"a")]
    assert "PLSC_CACHE_DIR" in caplog.text
