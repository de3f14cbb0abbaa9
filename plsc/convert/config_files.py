"""What a config file beside the weights says about the model's input. CVLface writes such files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from plsc.errors import UserError
from plsc.settings import checked

_MOST_BYTES = 1 << 20


def read_config_beside(weights: Path) -> dict[str, Any]:
    """Fields of `Preprocessing`, from the first such file that has a `color_space`."""
    for stem in (weights.stem, "model", "config"):
        for ending in ("yaml", "yml", "json"):
            file = weights.parent / f"{stem}.{ending}"
            if file.is_file() and file.stat().st_size < _MOST_BYTES and b"color_space" in file.read_bytes():
                try:
                    sections = list(_sections(yaml.load(file.read_bytes(), yaml.CBaseLoader)))
                    if sections:
                        return _fields(sections)
                except (yaml.YAMLError, UserError) as error:
                    raise UserError(f"{file}, beside the weights: {' '.join(str(error).split())}") from None
    return {}


def _sections(content: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    if isinstance(content, dict) and depth < 4:
        if "color_space" in content:
            yield content
        for inner in content.values():
            yield from _sections(inner, depth + 1)


def _fields(sections: list[dict[str, Any]]) -> dict[str, Any]:
    # A training config repeats the value through references such as ${dataset.color_space}.
    stated = {str(section["color_space"]).upper() for section in sections}
    orders = {order for order in stated if not order.startswith("$")}
    if len(orders) != 1:
        raise UserError("it does not give one color_space")
    fields = {"channel_order": checked("channel_order", orders.pop())}
    for section in sections:
        size = section.get("input_size")
        if isinstance(size, list):
            fields["image_size"] = checked("image_size", size[-2:])
    return fields
