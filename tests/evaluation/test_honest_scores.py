"""A figure is given only where it was measured, and means what it says."""

import re
import shutil
from pathlib import Path

import pytest

from tests.evaluation.simulated import coverage
from tests.people import command, pixel_model, printed_json, table, write_people

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def model(in_tmp_path):
    return f"--onnx_file {pixel_model('.')} --mirror False"


@pytest.mark.system
@pytest.mark.parametrize("noise", [0.55, 1.0], ids=["near 1", "in the middle"])
def test_intervals_cover_the_truth_with_twenty_people(noise):
    assert all(covered >= 0.92 for _, covered in coverage(20, 3, noise, 0.01, 100).values())


def test_a_far_that_cannot_be_measured_has_no_figure(model, capsys):
    write_people("trial/gallery", range(10), [0])
    write_people("trial/probe", range(20), [1])
    write_people("people", range(5), range(2))
    lines = [f"people/p{n}/0.png people/p{m}/1.png {int(n == m)}\n" for n in range(5) for m in range(5)]
    Path("pairs.txt").write_text("".join(lines))
    for figures in printed_json(
        f"validation {model} --val_targets trial,people,pairs.txt --fars 0.001,0.1", capsys
    ).values():
        by_far = {
            far: {value is None for name, value in figures.items() if name.endswith(f"@{far}")}
            for far in (0.001, 0.1)
        }
        assert by_far == {0.001: {True}, 0.1: {False}}


def test_a_printed_threshold_keeps_its_far(model, capsys):
    write_people("trial/gallery", range(10), [0])
    write_people("trial/probe", range(20), [1])
    command(f"validation {model} --val_targets trial --fars 0.1,0.2,0.3,0.4,0.5")
    printed = re.findall(r"search_threshold@([\d.]+) ([\d.]+)", capsys.readouterr().out)
    for far, threshold in printed:
        command(
            f"search {model} --gallery trial/gallery --image_path trial/probe --threshold {threshold} "
            "--output out.csv"
        )
        accepted = [
            row["accepted"] == "True" for row in table("out.csv") if re.search(r"/p1\d/", row["image"])
        ]
        assert sum(accepted) == round(10 * float(far))
    assert len(printed) == 5


def test_a_sorted_pair_list_loses_nothing(model, capsys):
    write_people(".", range(60), range(2), noise=70)
    same, different = (
        [f"p{n}/0.png p{(n + step) % 60}/1.png {1 - step}\n" for n in range(60)] for step in (0, 1)
    )
    Path("sorted.txt").write_text("".join(same + different))
    Path("mixed.txt").write_text("".join(map("".join, zip(same, different, strict=True))))
    found = printed_json(f"validation {model} --data_dir . --val_targets sorted,mixed", capsys)
    assert found["sorted"]["accuracy"] == found["mixed"]["accuracy"] < 1


def test_a_label_list_is_scored_as_classes_and_not_as_pairs(model, capsys):
    write_people(".", range(5), range(4))
    Path("val.txt").write_text(
        "".join(f"p{n}/{shot}.png town {n} calm\n" for n in range(5) for shot in range(4))
    )
    found = printed_json(f"validation {model} --data_dir . --val_targets val --label_column 3", capsys)["val"]
    assert (found["images"], found["identities"], found["rank1"]) == (20, 5, 1)


def test_a_probe_does_not_find_itself(model, capsys):
    write_people("trial/gallery", range(4), [0])
    write_people("trial/probe", range(4), [1])
    shutil.copy("trial/gallery/p0/0.png", "trial/probe/p0/copy.png")
    assert printed_json(f"validation {model} --val_targets trial", capsys)["trial"]["probes"] == 4
    shutil.rmtree("trial/probe")
    shutil.copytree("trial/gallery", "trial/probe")
    command(f"validation {model} --val_targets trial", 2)
    assert "also in the gallery" in capsys.readouterr().err
