import re
import sys

import pytest

import plsc
from plsc.commands import COMMANDS, main, run
from plsc.settings.checking import FIELDS

ACTIONS = ["gallery add", "gallery remove", "gallery list", "dataset inspect", "dataset pack"]


def help_of(command, capsys):
    name, *action = command.split()
    with pytest.raises(SystemExit, match="0"):
        run(name, [*action, "--help"])
    return capsys.readouterr().out


def test_the_top_level_says_what_each_command_does_and_the_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["plsc", "--help"])
    assert main() == 0
    assert dict(re.findall(r"^  (\w+) +(.*)", capsys.readouterr().out, re.M)) == COMMANDS
    monkeypatch.setattr(sys, "argv", ["plsc", "--version"])
    assert main() == 0 and capsys.readouterr().out == f"plsc {plsc.__version__}\n"


@pytest.mark.parametrize("command", [*COMMANDS, *ACTIONS, "dataset duplicates", "dataset glyphs"])
def test_every_flag_is_explained_in_a_sentence(command, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "1000")
    text = help_of(command, capsys)
    entries = re.findall(r"^  --.*(?:\n {5,}.*)*", text, re.M)
    assert entries or "positional arguments" in text
    for entry in entries:
        assert re.search(r"\s\s\S.*\.$", entry), entry


def test_training_leads_with_the_common_settings_and_lists_each_once(capsys):
    text = help_of("train", capsys)
    flags = re.findall(r"^  --(\w+)", text, re.M)
    assert flags[:4] == ["config_file", "data_dir", "output", "pretrained"]
    assert sorted(flags[1:]) == sorted(FIELDS) and "finetune" in text.partition("--data_dir")[0]
