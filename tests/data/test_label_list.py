import json
import pickle
import struct
import subprocess
import sys
import tarfile
from unicodedata import normalize

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from plsc.data import BrokenImage, open_dataset
from plsc.errors import UserError
from tests.data.samples import contents, encode, noise, write_files
from tests.launching import ROOT, environment

PATHS = ["a/one.png", "José María/two 2.JPG", "a/three.png"]
ROWS = list(zip(PATHS, [3, 1000, 3], strict=True))
CLEAN = [("3", encode(noise(0))), ("3", encode(noise(2))), ("1000", encode(noise(1)))]


@pytest.fixture
def listed(tmp_path):
    write_files(tmp_path, [*PATHS, "Bush, George/4.png", "#tag/5.png", "no_suffix"])

    def open_list(text, **options):
        (tmp_path / "label.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_dataset(tmp_path, **options)

    return open_list


def lines(pattern, ending="\n"):
    return "".join(pattern.format(*row) + ending for row in ROWS)


FORMS = {
    "tab": lines("{}\t{}"),
    "space": lines("{} {}"),
    "aligned": lines("  {:<30}{:>6}  "),
    "comma": lines("{}, {}"),
    "semicolon, decimal comma": lines("{};{},0"),
    "quotes": lines('"{}","{}"'),
    "quotes and spaces": lines('"{}" {}'),
    "windows": "\ufeff" + lines("{}\t{}", "\r\n").replace("/", "\\"),
    "old mac": lines("{}\t{}", "\r"),
    "decomposed accents": normalize("NFD", lines("{}\t{}")),
    "header": "path,label\n" + lines("{},{}"),
    "title": "Export of May\n\nimage file label\n" + lines("{} {}"),
    "blank lines and comments": "\n# made by hand\n" + lines("{};{};;", "\n\n;;;\n").rstrip(),
    "floats": lines("{}\t{:.1f}"),
    "numpy savetxt": lines("{} {:.18e}"),
    "padded with zeros": lines("{} {:05}"),
    "label first": lines("{1},{0}"),
    "named columns": ",path,age,label\n" + lines("7,{},40,{}"),
    "a URL and a width": "path,label,url,width\n" + lines("{0},{1},http://example.org/a.jpg,{1}"),
    "a mask": "path,mask,label\n" + lines("{},a/one_mask.png,{}"),
    "mixed separators": lines("{}\t{}").replace("\t1000", "   1000"),
}


@pytest.mark.parametrize("form", FORMS)
def test_saved_forms_give_the_clean_result(listed, form):
    assert contents(listed(FORMS[form])) == CLEAN


@pytest.mark.parametrize("separator", ["\t", ",", ";", " "])
def test_names_and_awkward_paths(listed, separator):
    rows = [
        ("a/one.png", "Zoë Q"),
        ("Bush, George/4.png", "311"),
        ("#tag/5.png", normalize("NFD", "Zoë\xa0Q")),
    ]
    dataset = listed("\n".join(map(separator.join, [("path", "label"), *rows])))
    assert contents(dataset) == [
        ("311", encode(noise(3))),
        ("Zoë Q", encode(noise(0))),
        ("Zoë Q", encode(noise(4))),
    ]


@pytest.mark.system
def test_accents_in_an_ascii_locale(listed, tmp_path):
    listed(FORMS["tab"])
    command = [sys.executable, ROOT / "tools/dataset.py", "inspect", tmp_path, "--json"]
    ascii_only = environment(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert json.loads(subprocess.check_output(command, env=ascii_only))["sizes"] == {"8x8": 3}


def test_file_without_a_suffix(listed):
    assert contents(listed("no_suffix 1")) == [("1", encode(noise(5)))]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a/one.png\t-1", "negative"),
        ("a/one.png\t2.5", "whole number"),
        ("a/one.png\t1,000", "whole number"),
        ("a/one.png\t1.000", "could be 1 or 1000"),
        ("a/one.png\tbob", "most labels here are numbers"),
        ("a/one.png\t1.23457E+11", "rounded by a spreadsheet"),
        ("a/one.png\t" + "9" * 5000, "63 bits"),
        ("a/one.png", "expected a path and a label"),
        ("a/one.png\t1\t2", "expected a path and a label"),
        ("Total\t3", "not an image"),
        ("a" * 20000, "longer than"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_rows_name_the_line(listed, line, message):
    with pytest.raises(UserError, match=f"label.txt line 5: .*{message}"):
        listed(lines("{}\t{}") + "\n" + line)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("00017\t0\n00018\t1", "line 1: no cell has an image's ending"),
        ("a/gone\t0\n" + lines("{}\t{}"), "line 1: .*neither a header nor the row"),
        ("a/new.jxl\tann\n" + lines("{}\tn{}"), "line 1: .*neither a header nor the row"),
        ("other/1.jpg\t0", "line 1: .*paths under"),
        (lines("{},{},5"), "line 1: 2 columns"),
        (lines("{} {} 5"), "line 1: 2 columns .*--label_column 2 or 3"),
        (lines("{}\tn{}") + "a/one.png\tnan", "line 4: .*missing label"),
        (lines("{}\t{}").encode("cp1252"), "line 2: not UTF-8"),
        (lines("{}\t{}").encode("utf-16"), "line 1: not UTF-8"),
    ],
)
def test_ambiguous_files_are_refused(listed, text, message):
    with pytest.raises(UserError, match=f"label.txt {message}"):
        listed(text)


def test_labels_are_renumbered_unless_num_classes_is_given(listed):
    text = "a/one.png 65505\na/three.png 1\nno_suffix 2049\n"
    assert listed(text).labels.tolist() == [0, 1, 2]
    assert list(listed(text).class_names) == ["1", "2049", "65505"]
    given = listed(text, num_classes=70000)
    assert (given.labels.tolist(), given.num_classes, given.labels.dtype) == (
        [1, 2049, 65505],
        70000,
        np.int64,
    )
    with pytest.raises(UserError, match=r"label.txt line 1 .*label 65505 is not below num_classes \(65505\)"):
        listed(text, num_classes=65505)


def test_missing_file_in_the_first_row_is_not_taken_for_a_header(listed):
    dataset = listed("a/gone.png\t0\n" + lines("{}\t{}"))
    with pytest.raises(BrokenImage, match=r"label.txt line 1 .*gone.png.*No such file"):
        dataset.images.load([0], 8)


def test_cached_index_gives_the_same_set(listed, tmp_path, cached_indexes):
    listed(FORMS["tab"])
    assert list(cached_indexes.glob("**/text.npy"))
    assert contents(open_dataset(tmp_path)) == CLEAN


def test_label_file(listed, tmp_path, monkeypatch):
    listed("a/one.png 0")
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/label.txt").write_text(FORMS["tab"])
    assert contents(open_dataset(tmp_path, "lists/label.txt")) == CLEAN
    assert contents(open_dataset(tmp_path, tmp_path / "lists/label.txt")) == CLEAN
    monkeypatch.chdir(tmp_path / "lists")
    for name, message in (("label.txt", "could be"), ("other.txt", "does not exist")):
        with pytest.raises(UserError, match=f"label_file {name} {message}"):
            open_dataset(tmp_path, name)


def test_is_bin(listed, tmp_path):
    for seed, protocol in enumerate((2, 4)):
        value = pickle.dumps(encode(noise(seed)), protocol)
        (tmp_path / f"{seed}.bin").write_bytes(struct.pack("<I3sI", 3, b"key", len(value)) + value)
    assert contents(listed("0.bin\t0\n1.bin\t1\n")) == [("0", encode(noise(0))), ("1", encode(noise(1)))]


def test_insightface_sample(real_data, tmp_path):
    with tarfile.open(real_data("insightface_bin") / "small_dataset.tar") as archive:
        archive.extractall(tmp_path, filter="data")
    root = tmp_path / "small_dataset"
    rows = [line.split("\t") for line in (root / "label.txt").read_text().splitlines()]
    assert contents(open_dataset(root)) == [(label, (root / path).read_bytes()) for path, label in rows]


@settings(
    max_examples=200,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(list(FORMS)), st.integers(0, 999), st.text(' \t\n\0,;"#\\.-e1é', max_size=3))
def test_damage_gives_a_set_or_a_message(listed, form, place, patch):
    whole = FORMS[form]
    place %= len(whole)
    try:
        dataset = listed(whole[:place] + (patch and patch + whole[place + 1 :]))
    except UserError as error:
        assert "label.txt" in str(error)
    else:
        assert 1 <= dataset.num_classes <= len(dataset) <= len(ROWS)
