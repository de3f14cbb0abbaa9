import csv
import html.parser
import re
from pathlib import Path

import numpy as np
import pytest

from plsc.backbones import Architecture
from plsc.commands import run
from tests.evaluation import direct
from tests.export.checkpoints import write_checkpoint
from tests.people import command, pixel_model, write_people

PEOPLE = ["=cmd()", "<img src=x onerror=alert(1)>", "Zoë", "007"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "run", Architecture("SmallNet", 16, 8))
    for name, views in zip(PEOPLE, direct.noisy_views(4, 4, 8), strict=True):
        for number, view in enumerate(views):
            direct.save_image(tmp_path / ("gallery" if number else "new") / name / f"{number}.png", view)
    return tmp_path


def search(*flags, status=0):
    assert run("search", ["--image_path=new", "--output=out.csv", *flags]) == status
    with open("out.csv", encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text))


def test_search_from_a_folder_or_saved_embeddings_and_any_form_of_the_model(folder, capsys):
    for name in ("gallery", "new"):
        assert run("inference", ["--checkpoint_dir=run", f"--image_path={name}", f"--output={name}.npz"]) == 0
    gallery = np.load("gallery.npz")
    new = np.load("new.npz")
    scores = new["embeddings"].astype(float) @ gallery["embeddings"].T
    threshold = np.median(scores)
    expected = []
    for image, row in zip(new["paths"], scores, strict=True):
        best = {}
        for at in np.argsort(-row):
            best.setdefault(gallery["paths"][at].split("/")[1].replace("=cmd", "'=cmd"), at)
        expected += [
            [
                image,
                str(rank),
                who,
                gallery["paths"][at],
                pytest.approx(row[at], abs=1e-5),
                str(row[at] > threshold),
            ]
            for rank, (who, at) in enumerate(list(best.items())[:3], 1)
        ]
    assert run("export", ["--checkpoint_dir=run", "--output_dir=."]) == 0
    assert "Used the checkpoint run/step-00000003" in capsys.readouterr().err
    for flags in (
        "--checkpoint_dir=run --gallery=gallery",
        "--model_file=SmallNet.json --params_file=SmallNet.pdiparams --gallery=gallery.npz",
    ):
        rows = search(*flags.split(), "--top_k=3", f"--threshold={threshold}")
        assert list(rows[0]) == ["image", "rank", "identity", "match", "cosine", "accepted"]
        assert [list({**row, "cosine": float(row["cosine"])}.values()) for row in rows] == expected
    assert [row["accepted"] for row in search("--checkpoint_dir=run", "--gallery=gallery.npz")] == [""] * 4

    write_checkpoint(folder / "other", Architecture("SmallResNet", 16, 8))
    for flags, message in (
        ("--checkpoint_dir=other", "another model (run/step"),
        ("--checkpoint_dir=run --mirror=True", "--mirror False"),
    ):
        search(*flags.split(), "--gallery=gallery.npz", status=2)
        assert message in capsys.readouterr().err


def test_the_report_stands_alone_and_names_stay_text(folder):
    nearly_the_same = direct.noisy_views(4, 4, 8)[1][1].copy()
    nearly_the_same[0, 0, 0] ^= 1
    direct.save_image(folder / "gallery/007/stray.png", nearly_the_same)
    assert (
        run(
            "validation", ["--checkpoint_dir=run", "--val_targets=gallery", "--report=r.html", "--plot_dir=."]
        )
        == 0
    )
    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    page = (folder / "r.html").read_text(encoding="utf-8")
    parser.feed(page)
    pictures = [attributes for tag, attributes in tags if tag == "img"]
    assert all(each["src"].startswith("data:image/") and "onerror" not in each for each in pictures)
    assert any(PEOPLE[1] in each["alt"] for each in pictures) and (folder / "gallery_roc.png").exists()
    assert "cosine 1.000" in page.split("false accepts")[1]
    assert "Mean average precision (mAP)" in page and "same_pairs" not in page


def test_the_report_shows_no_more_false_accepts_than_the_far_allows(in_tmp_path):
    model = pixel_model(".")
    for first in range(0, 80, 10):
        write_people(f"set{first}", range(first, first + 10), range(5), noise=90)
        command(f"validation --model {model} --mirror False --val_targets set{first} --report r.html")
        page = Path("r.html").read_text(encoding="utf-8")
        # A FAR of 0.001 allows one of the 1,125 pairs of different people.
        assert page.split("false accepts")[1].split("false rejects")[0].count("<figure>") == 1


@pytest.mark.parametrize(("noise", "listed"), [(15, {"p0/stray.png"}), (90, None)])
def test_labels_are_doubted_only_by_a_model_that_is_good_enough(in_tmp_path, noise, listed):
    write_people("people", range(60), range(4), noise=noise)
    Path("people/p1/3.png").rename("people/p0/stray.png")
    command(f"validation --model {pixel_model('.')} --mirror False --val_targets people --report r.html")
    page, _, doubted = Path("r.html").read_text(encoding="utf-8").partition("Labels to check")
    assert ("Labels are not checked" in page) == (listed is None)
    assert set(re.findall(r"</b><br>(.*?)<br>", doubted)) == (listed or set())


def test_embeddings_replace_embeddings_and_no_gallery(folder):
    flags = ["--model=run", "--image_path=gallery"]
    assert run("gallery", ["add", *flags, "--gallery=enrolled.npz"]) == 0
    before = (folder / "enrolled.npz").read_bytes()
    statuses = [run("inference", [*flags, f"--output={name}.npz"]) for name in ("enrolled", "new", "new")]
    assert statuses == [2, 0, 0] and (folder / "enrolled.npz").read_bytes() == before
