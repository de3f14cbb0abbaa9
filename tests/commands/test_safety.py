"""No command runs code that only a file names, or replaces a file that it did not write."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from plsc.backbones import Architecture
from plsc.drafts import draft_folder
from tests.export.checkpoints import write_checkpoint
from tests.people import command, write_people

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
    command(line := f"export --checkpoint_dir run --export_type {kind} --output_dir .", 2)
    assert Path(file).read_bytes() == b"the only copy" and sorted(os.listdir()) == sorted([file, "run"])
    os.remove(file)
    command(line)
    command(line)


def test_a_killed_commands_draft_is_removed_and_a_live_ones_is_not():
    script = "import os, pathlib, plsc.drafts\nwith plsc.drafts.draft_folder(pathlib.Path()): os._exit(0)"
    with draft_folder(Path()) as live:
        subprocess.run([sys.executable, "-c", script], check=True)
        assert len(os.listdir()) == 4
        with draft_folder(Path()) as new:
            assert {path for path in Path().iterdir() if path.is_dir()} == {live, new}
    assert os.listdir() == []
