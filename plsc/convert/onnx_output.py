"""Which of an ONNX model's outputs is the embedding."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from plsc.convert.onnx_files import open_session
from plsc.errors import UserError
from plsc.preprocessing import UnknownOutput

_OF_FEATURES = re.compile(r"embed|feat|pool", re.IGNORECASE)
_OF_CLASSES = re.compile(r"logit|prob|score|softmax|class_?(id|pred)|predict", re.IGNORECASE)


def embedding_output(
    model: onnx.ModelProto, path: Path, feed: Mapping[str, np.ndarray], asked: str | None
) -> str:
    names = [each.name for each in model.graph.output]
    if asked and asked not in names:
        raise UserError(f"output_name is {asked}, but {path} has the outputs {', '.join(names)}")
    if asked or len(names) == 1:
        return asked or names[0]
    count = len(next(iter(feed.values())))
    results = open_session(path).run(names, dict(feed))
    shapes = {
        name: each.shape for name, each in zip(names, results, strict=True) if _is_a_row_each(each, count)
    }
    candidates = [name for name in shapes if not _OF_CLASSES.search(name)] or list(shapes)
    candidates = [name for name in candidates if _OF_FEATURES.search(name)] or candidates
    if len(candidates) == 1:
        return candidates[0]
    if not shapes:
        raise UserError(f"{path}: none of its outputs ({', '.join(names)}) has one vector for each image")
    choices = " or ".join(f"{name} ({shape[1]} numbers)" for name, shape in shapes.items())
    raise UnknownOutput(
        f"{path} has several outputs that could be the embedding; give --output_name {choices}"
    )


def _is_a_row_each(result: object, count: int) -> bool:
    if not isinstance(result, np.ndarray) or result.dtype.kind != "f" or result.ndim < 2:
        return False
    return len(result) == count and result.shape[1] > 1 and set(result.shape[2:]) <= {1}
