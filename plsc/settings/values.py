"""The types of settings. YAML and flags both arrive as text, so each is read in one way."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from plsc.own_code import name_of

MAX_SIDE = 4096
FAMILIES = ("head", "batch_norm", "tokens", "attention", "convolution", "update")  # of kernels
Size = int | tuple[int, int]
PathNames = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_SPAN = re.compile(r"(?P<count>\+?[\d.][\d._]*(?:e[+-]?\d+)?)\s*(?:(?P<unit>step|epoch)s?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Span:
    """A length of training. Without a unit of its own, it is in `train_unit`."""

    count: float
    unit: str | None = None

    @classmethod
    def parse(cls, value: Any) -> "Span":
        if isinstance(value, cls):
            return value
        if match := _SPAN.fullmatch(str(value).strip()):
            with suppress(ValueError):
                count = float(match["count"])
                if count < 2**53:
                    return cls(count, match["unit"].lower() if match["unit"] else None)
        raise ValueError("should be a number from 0 up, alone or followed by `steps` or `epochs`")

    def __str__(self) -> str:
        return f"{self.count:.15g} {self.unit}s" if self.unit else f"{self.count:.15g}"


def _whole_number(value: Any) -> Any:
    """`1e6` is how a million classes get typed."""
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return value


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _entries(value: Any) -> Sequence[Any]:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def split_list(value: Any) -> list[Any]:
    """The items of a YAML list, of `a,b`, of `[a, b]`, or of nothing."""
    items = []
    for entry in _entries(value):
        if isinstance(entry, str):
            pieces = [piece.strip(" []'\"") for piece in entry.split(",")]
            items += [piece for piece in pieces if piece]
        else:
            items.append(entry)
    return items


def as_paths(paths: PathNames | None) -> list[Path]:
    several = [paths] if isinstance(paths, str | os.PathLike) else paths or []
    return [Path(os.path.expanduser(path)) for path in several if path != ""]


def sides(size: Size) -> tuple[int, int]:
    """Height and width."""
    return size if isinstance(size, tuple) else (size, size)


def image_size_of(value: Any) -> Size:
    """From a side, `HEIGHTxWIDTH` or a pair. A square is one number, as it always was in checkpoints."""
    if isinstance(value, list | tuple):
        parts = value
    else:
        parts = re.split(r"\s*[xX\u00d7*,]\s*", str(value).strip("[]() "))
    with suppress(ValueError, TypeError):
        numbers = [float(part) for part in parts]
        if len(numbers) in (1, 2) and all(1 <= number <= MAX_SIDE and number % 1 == 0 for number in numbers):
            height = int(numbers[0])
            width = int(numbers[-1])
            return height if height == width else (height, width)
    raise ValueError(f"should be a whole number from 1 to {MAX_SIDE}, or two such as HEIGHTxWIDTH")


def shown_size(size: Size) -> str:
    return "{}x{}".format(*sides(size))


def _per_channel(values: list[float]) -> list[float]:
    if len(values) not in (1, 3):
        raise ValueError("should be one number, or one for each of the three channels")
    return values[:1] if len(set(values)) == 1 else values


def _split_paths(value: Any) -> list[str]:
    """As `split_list`, but a path that exists is taken as it is, commas and all."""
    paths = []
    for entry in _entries(value):
        entry = str(entry)
        whole = os.path.exists(os.path.expanduser(entry))
        paths += [entry] if whole else [piece.strip() for piece in entry.split(",") if piece.strip()]
    return paths


def keywords_of(value: Any) -> dict[str, Any]:
    """From a dict, or from YAML such as `{depth: 4, rate: 1e-3}`."""
    if isinstance(value, str):
        with suppress(yaml.YAMLError):
            value = yaml.compose(value, yaml.CBaseLoader)
    if value is None:
        return {}
    if isinstance(value, yaml.Node):
        value = _plain(value, set())
    has_names = isinstance(value, Mapping) and all(
        isinstance(key, str) and key.isidentifier() for key in value
    )
    if not has_names:
        raise ValueError("should be names with values, as in {depth: 4, width: 64}")
    return dict(value)


def _plain(node: yaml.Node, seen: set[int]) -> Any:
    """The node as Python values. YAML 1.1's own types would make 1e-3 a string, and 010 eight."""
    if id(node) in seen:
        raise ValueError("should have no aliases")
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _plain(each, seen) for key, each in node.value}
    if not isinstance(node, yaml.ScalarNode):
        return [_plain(each, seen) for each in node.value]
    if node.style:
        return node.value
    for number in (int, float):
        with suppress(ValueError):
            return number(node.value)
    words = {"true": True, "false": False, "null": None, "none": None, "~": None, "": None}
    return words.get(node.value.lower(), node.value)


def plain_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords as a record holds them. What JSON cannot hold is only named."""

    def plain(thing: Any) -> Any:
        return thing.item() if isinstance(thing, np.generic) else f"<{name_of(thing)}>"

    return json.loads(json.dumps(keywords, default=plain, skipkeys=True), parse_constant=str)


def are_plain(keywords: Mapping[str, Any]) -> bool:
    """Whether `plain_keywords` keeps all of them."""
    others: list[Any] = []
    json.dumps(keywords, default=others.append, skipkeys=True)
    return all(isinstance(each, np.generic) for each in others)


def families_in(kernels: str) -> frozenset[str]:
    """The families that the setting `kernels` wants to be native."""
    named = {"auto": FAMILIES, "native": FAMILIES, "graph": ()}
    return frozenset(named.get(kernels, kernels.split(",")))


def _score_name(name: str) -> str:
    """The name as the scores spell it: TAR@1e-3 is tar@0.001."""
    kind, _, far = name.strip().lower().partition("@")
    try:
        return f"{kind}@{float(far):g}" if far else kind
    except ValueError:
        raise ValueError("should be a score such as map, rank1 or tar@0.001") from None


def _name_or_callable(value: Any) -> Any:
    if not (isinstance(value, str) or callable(value)):
        raise ValueError("should be a name, a Layer, its class, or a function that returns one")
    return value


@dataclass(frozen=True)
class OneOf:
    """Names, in any case. With `or_function`, also a function, or its import path."""

    choices: tuple[str | None, ...]
    or_function: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return PlainValidator(self._choose).__get_pydantic_core_schema__(source, handler)

    def _choose(self, value: Any) -> Any:
        if self.or_function and (callable(value) or ":" in str(value)):
            return value
        for choice in self.choices:
            if str(choice).lower() == str(value).lower():
                return choice
        raise ValueError(f"should be {self}")

    def __str__(self) -> str:
        names = ", ".join(filter(None, self.choices))
        parts = []
        if names:
            parts.append(f"one of {names}")
        if self.or_function:
            parts.append("a function of your own, as module:function")
        return ", or ".join(parts)


@dataclass(frozen=True)
class SomeOf:
    """One of the `words`, or a list of some of the `items`, which becomes a text with commas."""

    words: tuple[str, ...]
    items: tuple[str, ...]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return PlainValidator(self._choose).__get_pydantic_core_schema__(source, handler)

    def _choose(self, value: Any) -> str:
        names = {str(name).lower() for name in split_list(value)}
        if len(names) == 1 and names <= set(self.words):
            return names.pop()
        if not names or not names <= set(self.items):
            raise ValueError(f"should be {self}")
        return ",".join(item for item in self.items if item in names)

    def __str__(self) -> str:
        return f"one of {', '.join(self.words)}, or a list of some of {', '.join(self.items)}"


Int = Annotated[int, BeforeValidator(_whole_number)]
ImageSize = Annotated[Size, PlainValidator(image_size_of), PlainSerializer(lambda size: size)]
Length = Annotated[Span, PlainValidator(Span.parse), PlainSerializer(str)]
Lengths = Annotated[list[Length], BeforeValidator(split_list)]
Counts = Annotated[list[Annotated[Int, Field(ge=1)]], BeforeValidator(split_list)]
Shares = Annotated[list[Annotated[float, Field(gt=0, lt=1)]], BeforeValidator(split_list)]
Levels = Annotated[list[float], BeforeValidator(split_list), AfterValidator(_per_channel)]
Deviations = Annotated[
    list[Annotated[float, Field(gt=0)]], BeforeValidator(split_list), AfterValidator(_per_channel)
]
Kernels = Annotated[str, SomeOf(("auto", "native", "graph"), FAMILIES)]
Score = Annotated[str, AfterValidator(_score_name)]
Word = Annotated[str, BeforeValidator(_number_as_text)]
Names = Annotated[list[Word], BeforeValidator(split_list)]
PathText = Annotated[str, AfterValidator(os.path.expanduser)]
Paths = Annotated[list[PathText], BeforeValidator(_split_paths)]
Keywords = Annotated[dict[str, Any], PlainValidator(keywords_of)]
NameOrCallable = Annotated[Any, AfterValidator(_name_or_callable)]
