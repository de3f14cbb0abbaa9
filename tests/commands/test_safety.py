"""No command runs code that only a file names, or replaces a file that it did not write."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from plsc.backbones import Architecture
from plsc.drafts import draft_folder, replacing
from tests.export.checkpoints import write_checkpoint
from tests.people import command, picture, pixel_model, write_people

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize(
    ("version", "line"),
    [
        (1, "inference --checkpoint_dir run --image_path people/p0/0.png"),
        (1, "inference --model run --image_path people/p0/0.png"),
        (1, "export --checkpoint_dir run --output_dir model"),
        (2, "train --pretrained run --data_dir people --dry_run True"),
        (2, "train --resume True --output run --data_dir people"),
    ],
)
def test_a_module_that_only_a_checkpoint_names_is_not_imported(version, line, monkeypatch, capsys):
    shutil.copytree(Path(__file__).parent.parent / f"checkpoint/format-{version}", "run")
    write_people("people", range(2), range(2))
    monkeypatch.delitem(sys.modules, "tests.training.tiny_nets", raising=False)
    command(line, 2)
    assert "--backbone tests.training.tiny_nets:TinyNet" in capsys.readouterr().err
    assert "tests.training.tiny_nets" not in sys.modules


@pytest.mark.system
@pytest.mark.parametrize(
    ("kind", "architecture", "file"),
    [
        ("paddle", Architecture("SmallNet", 8, 16), "SmallNet.json"),
        ("paddle", Architecture("SmallNet", 8, 16), "SmallNet.pdiparams"),
        ("onnx", Architecture("SmallNet", 8, 16), "SmallNet.onnx"),
        ("arcface_torch", Architecture("mbf", 8, 112), "model.pt"),
    ],
)
def test_export_replaces_only_an_export(kind, architecture, file, fresh_program):
    write_checkpoint(Path("run"), architecture)
    Path(file).write_bytes(b"the only copy")
    line = f"export --checkpoint_dir run --export_type {kind} --output_dir ."
    command(line, 2)
    assert Path(file).read_bytes() == b"the only copy" and sorted(os.listdir()) == sorted([file, "run"])
    os.remove(file)
    command(line)
    command(line)


def test_a_draft_is_private_and_an_output_keeps_its_permissions():
    Path("usual").touch()
    file = Path("output")
    with replacing(file) as draft:
        draft.write_text("first")
        assert draft.parent.stat().st_mode & 0o077 == 0
    assert file.stat().st_mode == Path("usual").stat().st_mode
    file.chmod(0o640)
    with replacing(file) as draft:
        draft.write_text("second")
    assert file.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("dataset duplicates people {} --threshold 0.5 --output out.csv", "out.csv"),
        ("dataset duplicates people {} --threshold 0.5 --output out.csv", "out.html"),
        ("dataset inspect people --contact_sheet out.png", "out.png"),
        ("dataset inspect people --contact_sheet out.jpg", "out.jpg"),
        ("search {} --gallery people --image_path people --output out.csv", "out.csv"),
        ("inference {} --image_path people --output out.npz", "out.npz"),
        ("validation {} --val_targets people --report out.html", "out.html"),
        ("validation {} --val_targets people --plot_dir .", "people_roc.png"),
    ],
)
def test_a_command_replaces_its_own_output_and_nothing_else(line, file):
    write_people("people", range(3), range(2))
    line = line.format(f"--model {pixel_model('.')}")
    if file.endswith((".png", ".jpg")):
        Image.fromarray(picture(0, side=160)).save(file)
    else:
        Path(file).write_text("image,identity\nmy,notes\n")
    before = Path(file).read_bytes()
    command(line, 2)
    assert Path(file).read_bytes() == before
    os.remove(file)
    command(line)
    command(line)


def test_a_list_of_duplicates_that_lost_a_row_is_not_replaced():
    write_people("people", range(3), [0], "=p&{person}/0.png")
    line = f"dataset duplicates people --model {pixel_model('.')} --threshold -1 --output out.csv"
    command(line)
    command(line)
    edited = b"".join(Path("out.csv").read_bytes().splitlines(keepends=True)[:-1])
    Path("out.csv").write_bytes(edited)
    command(line, 2)
    assert Path("out.csv").read_bytes() == edited


def test_benchmark_keeps_other_results(capsys):
    Path("results.json").write_text('{"accuracy": [0.9]}')
    command("benchmark --device cpu --output .", 2)
    assert "will not be replaced" in capsys.readouterr().err


@pytest.mark.system
def test_a_killed_commands_draft_is_removed_and_a_live_ones_is_not():
    script = "import os, pathlib, plsc.drafts\nwith plsc.drafts.draft_folder(pathlib.Path()): os._exit(0)"
    with draft_folder(Path()) as live:
        subprocess.run([sys.executable, "-c", script], check=True)
        assert any(path.is_dir() and path != live for path in Path().iterdir())
        with draft_folder(Path()) as new:
            assert {path for path in Path().iterdir() if path.is_dir()} == {live, new}
    assert os.listdir() == []
