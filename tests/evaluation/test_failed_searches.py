"""The report shows each failed probe beside what it found."""

import re
from pathlib import Path

import pytest

from tests.people import command, pixel_model, write_people

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def searches(target):
    """For each row, the kind and the file of each picture."""
    command(f"validation --model {pixel_model('.')} --mirror False --val_targets {target} --report r.html")
    rows = Path("r.html").read_text(encoding="utf-8").split('<div class="search">')[1:]
    return [
        re.findall(r'<figure class="(\w+)"><img class="" alt="[^"]*?(\w+/\w+)\.\w+"', row) for row in rows
    ]


def test_a_folder_of_classes():
    write_people("people", range(8), range(3))
    assert searches("people") == []
    Path("people/p1/2.png").rename("people/p0/stray.png")
    (row,) = [each for each in searches("people") if each[0] == ("probe", "p0/stray")]
    assert set(row[1:3]) == {("wrong", "p1/0"), ("wrong", "p1/1")}
    assert {name for kind, name in row if kind == "right"} & {"p0/0", "p0/1", "p0/2"}
    assert ("right", "p0/stray") not in row


def test_a_gallery_and_its_probes():
    write_people("set/gallery", range(3), [0])
    write_people("set/probe", [0, 1, 2, 9], [1])
    write_people("set/probe", [2], [2], "p1/stray.png")
    (row,) = searches("set")
    assert row[:2] == [("probe", "p1/stray"), ("wrong", "p2/0")] and ("right", "p1/0") in row


def test_a_match_in_the_probes_own_camera_is_not_shown():
    for person, pattern in (
        (1, "query/0001_c1s1_000001_00.jpg"),
        (1, "bounding_box_test/0001_c1s1_000002_00.jpg"),
        (1, "bounding_box_test/0002_c2s1_000003_00.jpg"),
        (5, "bounding_box_test/0001_c2s1_000004_00.jpg"),
    ):
        write_people("market", [person], [0], pattern, side=32)
    (row,) = searches("market --layout market1501")
    assert [(kind, name[-4]) for kind, name in row] == [("probe", "1"), ("wrong", "3"), ("right", "4")]
