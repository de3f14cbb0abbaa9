"""What a reader of one of the hub's forms hands over."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from plsc.checkpoint.files import Tensors


@dataclass(frozen=True)
class Found:
    backbone: str
    features: int
    arguments: dict[str, Any]
    tensors: Tensors
    name_of: Callable[[str], str]  # their name for one of our layers
    rescale: Callable[[Tensors], Tensors] = dict


def renaming(rules: Mapping[str, str]) -> Callable[[str], str]:
    """Applies each pattern's replacement in turn."""

    def rename(key: str) -> str:
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        return key

    return rename
