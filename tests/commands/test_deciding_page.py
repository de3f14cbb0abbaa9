"""The commands of docs/deciding.md, on ORL."""

import csv
import json
import re
import shlex
import shutil

import numpy as np

from plsc.backbones import Architecture
from plsc.commands import run
from plsc.convert.parts import slots_of
from plsc.convert.torch_files import write_state_dict
from plsc.convert.torch_names import arcface_torch_parts
from tests.backbones.weights import random_weights
from tests.launching import ROOT


def write_someones_weights(file):
    architecture = Architecture("FresResNet18", 32, 16)
    weights, slots = random_weights(architecture), slots_of(architecture)
    pairs = zip(slots, arcface_torch_parts(slots), strict=True)
    weights["linear.bias"] = np.zeros(architecture.embedding_size, "float32")  # only theirs has one
    theirs = {name: weights[slot.key_of(own)] for slot, part in pairs for own, name in part.names.items()}
    write_state_dict(file, {name: each.T if each.ndim == 2 else each for name, each in theirs.items()})


def test_from_photos_to_a_search(real_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number in range(1, 41):
        for shot in range(1, 11):
            trial = "trial/gallery" if shot <= 3 and number <= 35 else "trial/probe"
            folder = (
                tmp_path / ("people" if number <= 20 else "unseen" if number <= 30 else trial) / f"s{number}"
            )
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(real_data("orl") / f"s{number}/{shot}.pgm", folder)
    write_someones_weights(tmp_path / "model.pt")

    printed = ""
    for name, *flags in map(
        shlex.split, re.findall(r"^plsc (.*)", (ROOT / "docs/deciding.md").read_text(), re.M)
    ):
        if name == "search":
            found = json.loads(printed.splitlines()[-2])["trial"]
            flags[flags.index("0.5")] = str(found["search_threshold@0.1"])
        flags += ["--json"] * ("trial" in flags)
        assert run(name, flags + ["--train_num=10", "--num_workers=0"] * (name == "train")) == 0
        printed += capsys.readouterr().out
    assert (
        re.search(r"held_out map: \S+ before training, \S+ after", printed)
        and "also as tuned/best" in printed
    )
    assert "pairs 4950" in printed and "Worst false accepts" in (tmp_path / "report.html").read_text()

    with open("matches.csv", encoding="utf-8-sig", newline="") as text:
        accepted = [
            (row["image"].split("/")[2], row["identity"])
            for row in csv.DictReader(text)
            if row["accepted"] == "True"
        ]
    assert sum(int(person[1:]) > 35 for person, _ in accepted) == 5  # a tenth of 50
    rate = found["identification_rate@0.1"]
    assert sum(person == identity for person, identity in accepted) == round(35 * rate)
