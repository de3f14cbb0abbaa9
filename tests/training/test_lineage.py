"""No class that the starting weights have been trained on is held out."""

import shutil
from pathlib import Path

import pytest

from plsc.checkpoint import lineage, open_checkpoint
from tests.people import command, write_people
from tests.training.test_defaults import TINY, resolved

pytestmark = pytest.mark.usefixtures("in_tmp_path")

NUMBERED = "{person}/{shot}.png"


def train(flags):
    command(f"train {TINY} --train_num 1 {flags}")


def would_hold_out(flags):
    held = resolved(f"{TINY} --holdout_share 0.5 {flags}").dataset.held_out
    return {held.class_names[each] for each in held.class_ids.tolist()} if held else set()


def test_a_class_is_known_by_any_of_its_merged_names():
    write_people("first", range(12), range(2))
    write_people("first", range(6), [2, 3], "also{person}/{shot}.png")
    Path("first.csv").write_text("first,second\n" + "".join(f"also{n},p{n}\n" for n in range(6)))
    train("--data_dir first --merge_classes first.csv --output old")
    write_people("second", range(24), [4, 5])
    write_people("second", range(6, 12), [6, 7], "alias{person}/{shot}.png")
    Path("second.csv").write_text("first,second\n" + "".join(f"alias{n},p{n}\n" for n in range(6, 12)))
    found = would_hold_out("--pretrained old --data_dir second --merge_classes second.csv")
    assert found and found <= {f"p{person}" for person in range(12, 24)}


def test_numbers_stay_known_through_a_run_on_other_data():
    write_people("first", range(12), range(2), NUMBERED)
    train("--data_dir first --output old")
    train(f"--data_dir {write_people('other', range(50, 54), range(2))} --pretrained old --output middle")
    write_people("new", range(24), [2, 3], NUMBERED)
    new = {str(number) for number in range(12, 24)}
    assert not would_hold_out("--pretrained middle --data_dir new") <= new
    assert set() < would_hold_out("--pretrained middle --data_dir new --pretrained_centers True") <= new
    shutil.copy("first/0/0.png", "new/0")
    assert set() < would_hold_out("--pretrained middle --data_dir new") <= new


def test_every_class_of_a_large_set_is_known_by_its_own_images(monkeypatch):
    monkeypatch.setattr(lineage, "_MOST_IMAGES_READ", 4)
    write_people("first", range(12), [1, 2])
    train("--data_dir first --output old")
    write_people("second", range(24), [0, 1], "renamed{person}/{shot}.png")
    found = would_hold_out("--pretrained old --data_dir second")
    assert found and found <= {f"renamed{person}" for person in range(12, 24)}
    shutil.copytree("first", "exchanged", ignore=lambda _, names: {"p7"} & set(names))
    write_people("exchanged/p7", [99], [1, 2], "{shot}.png")
    kept = resolved(f"{TINY} --pretrained old --data_dir exchanged").data.inherited_centers
    names = open_checkpoint("old").class_names()
    assert [names[at] for at in range(12) if kept[at] < 0] == ["p7"]


def test_sets_of_one_name_are_merged_in_any_order_and_spaces_count(capsys):
    for folder, people in (("a/train", range(3)), ("b/train", range(3, 6))):
        for number, person in enumerate(people):
            write_people(f"{folder}/{number}", [person], range(2 + person), "{shot}.png")
    write_people("a/train/0 ", [9], range(20), "{shot}.png")
    names = resolved(f"{TINY} --data_dir a/train,b/train").dataset.class_names
    Path("pairs.csv").write_text(f'first,second\n"{names[1]}","{names[6]}"\n')
    for order in ("a/train,b/train", "b/train,a/train"):
        labels = resolved(f"{TINY} --data_dir {order} --merge_classes pairs.csv").dataset.labels.tolist()
        assert max(map(labels.count, labels)) == 20 + 7
