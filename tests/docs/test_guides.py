"""Every other page with code to run, in a folder that has the files which the pages name."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, blocks, follow, name_of, write_someones_weights
from tests.people import command, write_people

pytestmark = pytest.mark.docs
GUIDES = [page for page in PAGES if page.parent.name != "tutorials" and blocks(page, "sh", "python")]
_LANDMARKS = "11 15 21 15 16 20 12 26 20 26"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("files")
        patch.chdir(folder)
        groups = {
            "people": range(20),
            "more-people": range(18, 24),
            "unseen": range(30, 40),
            "photos": [0, 1],
        }
        for name, people in groups.items():
            write_people(name, people, range(6), side=32)
        shutil.copy("photos/p0/0.png", "photo.jpg")
        shutil.copy("photos/p0/1.png", "other.jpg")
        lines = (f"{image} {_LANDMARKS}\n" for image in Path("people").rglob("*.png"))
        Path("landmarks.txt").write_text("".join(lines))
        write_someones_weights(Path("model.pt"))
        command("train --config_file quickstart --data_dir people --train_num 4 --output my-run")
        command("export --checkpoint_dir my-run --export_type onnx --output_dir exported")
        Path("exported/SmallNet.onnx").rename("large.onnx")
        command("gallery add --model large.onnx --image_path people --gallery enrolled.npz")
    return folder


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_the_page_runs(page, files, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    if "plsc.init()  #" in page.read_text():
        request.getfixturevalue("fresh_program")
    follow(page)
