import json
import re
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest

from plsc.checkpoint import open_checkpoint
from tests.docs.pages import follow, run_command, write_someones_weights
from tests.people import table, write_people

pytestmark = [pytest.mark.docs, pytest.mark.usefixtures("in_tmp_path")]


def test_train_on_many_classes(capsys):
    write_people("people", range(10), range(10), side=32)
    follow("docs/tutorials/many-classes.md")
    million = open_checkpoint("million")
    assert (million.step, million.num_classes, len(million.manifest.shards)) == (20, 10**6, 2)
    assert "resumed from million/step-00000010" in capsys.readouterr().out
    assert np.load("embeddings.npz")["embeddings"].shape == (100, 128)


def test_tune_a_model_and_search_with_it(real_data, capsys):
    shutil.copytree(real_data("orl"), "all-people")
    write_someones_weights(Path("model.pt"))
    printed = []
    trial = {}

    def as_the_reader_does(words):
        if words[1] == "search":
            words[words.index("0.5")] = str(trial["search_threshold@0.1"])
        is_trial = "trial" in words
        run_command([*words, "--json"] if is_trial else words)
        printed.append(capsys.readouterr().out)
        if is_trial:
            trial.update(json.loads(printed[-1])["trial"])

    follow("docs/tutorials/tune-and-search.md", as_the_reader_does)
    assert re.search(r"held_out map: \S+ before training, \S+ after", printed[0])
    assert "also as tuned/best" in printed[0]
    assert "pairs 4950" in printed[1] and "Worst false accepts" in Path("report.html").read_text()
    accepted = [
        (row["image"].split("/")[2], row["identity"])
        for row in table("matches.csv")
        if row["accepted"] == "True"
    ]
    assert sum(not Path("trial/gallery", person).exists() for person, _ in accepted) == 5  # a tenth of 50
    assert sum(person == identity for person, identity in accepted) == round(
        35 * trial["identification_rate@0.1"]
    )


def test_speed_up_a_program(fresh_program, capsys):
    names = follow("docs/tutorials/speed-up-a-program.md")
    assert names["check"].largest < 1e-6 and "the numbers are the same" in capsys.readouterr().out
    assert names["report"].bytes_saved > 200_000 * 32 * 4
    saved = paddle.static.load_program_state("saved/model")["items"]
    np.testing.assert_array_equal(saved, paddle.static.global_scope().find_var("items").get_tensor())
