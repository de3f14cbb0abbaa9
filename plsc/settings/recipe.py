"""Finding a YAML recipe and reading it, with the line of each setting."""

import difflib
import os
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from plsc.errors import UserError
from plsc.settings.values import keywords_of

MAX_RECIPE_BYTES = 64 * 1024

_PACKAGE = Path(__file__).resolve().parent.parent
# An installed copy has the recipes inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "recipes" if any(_PACKAGE.glob("recipes/*.yaml")) else _PACKAGE.parent / "configs"

Text = str | list[str] | None


class Entry(NamedTuple):
    """A setting as it was written, and where."""

    value: Any  # `Text`, unless it comes from Python or is backbone_args
    where: str


def text_or_none(name: str, text: str) -> str | None:
    if name in ("split_column", "camera_column") and text.lower() == "none":
        return "none"  # It declares that there is no such column, which is more than not being set.
    return None if text.lower() in ("", "~", "null", "none") else text


def bundled_names() -> list[str]:
    return sorted(recipe.stem for recipe in BUNDLED.glob("*.yaml"))


def find_recipe(config_file: str, setting: str = "config_file") -> Path:
    """`setting` is what messages call the value."""
    path = Path(os.path.expanduser(config_file))
    if path.suffix == ".py":
        raise UserError(
            f"{setting} {path} is Python, which is not run: write each `config.NAME = VALUE` "
            "as a line `NAME: VALUE` of a .yaml file"
        )
    if path.exists() and not path.is_dir():
        return path
    recipes = bundled_names()
    name = path.name.removesuffix(".yaml")
    if name in recipes and str(path.parent) in (".", "configs"):
        return BUNDLED / f"{name}.yaml"
    nearest = difflib.get_close_matches(name, recipes, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"the bundled recipes are {', '.join(recipes)}"
    raise UserError(f"{setting} {config_file} is neither a file nor a bundled recipe; {hint}")


def read_chain(path: Path, extending: tuple[Path, ...] = ()) -> list[tuple[Path, dict[str, Entry]]]:
    """Each recipe with its own lines, from the one that extends no other down to `path`."""
    lines = _read_lines(path)
    chain = (*extending, path.resolve())
    base = lines.pop("extends", None)
    if base is None:
        return [(path, lines)]
    if not isinstance(base.value, str):
        raise UserError(f"{base.where}: extends needs one recipe, by its path or its bundled name")
    beside = path.parent / os.path.expanduser(base.value)
    try:
        # A copy of a bundled recipe may keep its name, and extend it.
        is_beside = beside.is_file() and beside.resolve() != chain[-1]
        found = beside if is_beside else find_recipe(base.value, "extends")
    except UserError as error:
        raise UserError(f"{base.where}: {error}") from None
    if found.resolve() in chain:
        raise UserError(f"{base.where}: {found} would extend itself")
    return [*read_chain(found, chain), (path, lines)]


def _read_lines(path: Path) -> dict[str, Entry]:
    document = _compose(path)
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise UserError(
            f"{_where(path, document)}: expected lines of `name: value`, with a space after the colon"
        )
    entries: dict[str, Entry] = {}
    for key, node in document.value:
        name = str(key.value)
        where = _where(path, key)
        entry = Entry(_text(node, name, where), where)
        if name in entries and entries[name].value != entry.value:
            raise UserError(f"{where}: {name} already has another value at {entries[name].where}")
        entries[name] = entry
    return entries


def _compose(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECIPE_BYTES + 1)
        if len(data) > MAX_RECIPE_BYTES:
            raise UserError(f"config_file {path} is over {MAX_RECIPE_BYTES // 1024} KiB: is it the recipe?")
        # The base loader leaves scalars as text. YAML 1.1's own types make 1e-4 a string and 010 eight.
        return yaml.compose(data, yaml.CBaseLoader)
    except OSError as error:
        raise UserError(f"cannot read config_file {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
        # An unclosed quote or a missing colon is noticed lines after it; a stray indent, on the spot.
        mark = marks[-1] if "block mapping" in str(error.context) else marks[0]
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise UserError(f"{path} line {mark.line + 1} is not valid YAML: {problem}") from error
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise UserError(f"{path} line {line} is not UTF-8 text: {error.reason}") from error


def _text(node: yaml.Node, name: str, where: str) -> Any:
    if name == "backbone_args" and isinstance(node, yaml.MappingNode):
        try:
            return keywords_of(node)
        except ValueError as error:
            raise UserError(f"{where}: {name} {error}") from None
    if isinstance(node, yaml.ScalarNode):
        return text_or_none(name, node.value.strip())
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise UserError(
        f"{where}: {name} holds nested settings, but a recipe is flat: `name: value` on each line"
    )


def _where(path: Path, node: yaml.Node) -> str:
    return f"{path} line {node.start_mark.line + 1}"
