"""One node of an ONNX graph, with its inputs as far as they are known."""

from dataclasses import dataclass
from typing import Any

import onnx

from plsc.convert.translation.probing import Shape
from plsc.convert.translation.steps import Varying


class Unsupported(Exception):
    """A form of a known op. The text continues "the op ..."."""


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    inputs: list[Any]  # an `Operand`, or None for one that is left out
    shapes: list[Shape]  # of its results
    opset: int

    @property
    def x(self) -> Varying:
        if not isinstance(self.inputs[0], Varying):
            raise Unsupported("gets the image in another input than its first")
        return self.inputs[0]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def get(self, name: str, default: Any = None, at: int | None = None) -> Any:
        """An attribute, or the constant input number `at` that it became in later opsets."""
        if at is not None and (values := self.constant(at)) is not None:
            return values.tolist()
        for each in self.proto.attribute:
            if each.name == name:
                value = onnx.helper.get_attribute_value(each)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def constant(self, at: int) -> Any:
        value = self.inputs[at] if at < len(self.inputs) else None
        if isinstance(value, Varying):
            raise Unsupported(f"has an input, number {at + 1}, that depends on the image")
        return value

    def axis(self, default: int) -> int:
        return self.get("axis", default) % len(self.inputs[0].shape)
