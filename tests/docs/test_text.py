"""What the docs say about the code and about each other."""

import argparse
import re
import runpy

import pytest

import passes
import plsc
from plsc.commands import COMMANDS, run
from plsc.commands.parser import Parser
from tests.docs.pages import PAGES, blocks, commands, name_of
from tests.launching import ROOT
from tests.training.runs import read_settings

every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)


def test_the_generated_pages_are_current_and_complete():
    generated = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    for file, text in generated.items():
        assert file.read_text() == text, "run make docs"
    api = generated[ROOT / "docs/reference/python-api.md"]
    assert all(f"### `{each.__name__}.{name}`" in api for each in (plsc, passes) for name in each.__all__)


@every_page
def test_links_lead_somewhere(page):
    for file, _, anchor in (each.partition("#") for each in re.findall(r"\]\((?!http)(.*?)\)", prose(page))):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                file
            )


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[2:] if f"({name_of(page)})" not in readme] == []


def test_the_code_names_only_pages_that_exist():
    files = [file for top in ("plsc", "passes", "configs", "benchmarks") for file in (ROOT / top).rglob("*")]
    text = "".join(file.read_text() for file in files if file.suffix in (".py", ".yaml"))
    assert [name for name in re.findall(r"docs/[\w/-]+\.md", text) if not (ROOT / name).exists()] == []


class Parsed(Exception):
    pass


@every_page
def test_commands_that_are_not_run_have_valid_flags(page, monkeypatch):
    def only_parse(parser, arguments):
        argparse.ArgumentParser.parse_args(parser, arguments)
        raise Parsed

    monkeypatch.setattr(Parser, "parse_args", only_parse)
    for words in (words for _, text in blocks(page, "bash") for words in commands(text)):
        if "--config_file" in words:
            assert read_settings(words[words.index("--config_file") :])
        elif words[0] == "plsc":
            assert words[1] in COMMANDS
            with pytest.raises(Parsed):
                run(words[1], words[2:])
        else:
            assert all((ROOT / word).exists() for word in words if word.startswith(("benchmarks/", "tools/")))
