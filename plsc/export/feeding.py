"""What a model from elsewhere takes as its input, where that is not RGB from -1 to 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from plsc.data.decoding import MIDDLE_GREY

_FIRST_NODES = 8


@dataclass(frozen=True)
class Feeding:
    """`(pixel - input_mean) / input_std`, with one number or one for each channel. None is the usual."""

    input_mean: Sequence[float] | None = None
    input_std: Sequence[float] | None = None
    channel_order: str | None = None

    @classmethod
    def of_onnx_model(cls, file: Path) -> "Feeding":
        """As the `insightface` package decides: nodes named Sub and Mul at the start mean raw pixels."""
        import onnx

        graph = onnx.load(file, load_external_data=False).graph
        names = [node.name for node in graph.node[:_FIRST_NODES]]
        starts = ("Sub", "_minus"), ("Mul", "_mul")
        normalises = all(any(name.startswith(start) for name in names) for start in starts)
        takes_bytes = graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
        return cls([0], [1]) if normalises or takes_bytes else cls()

    def or_else(self, other: "Feeding") -> "Feeding":
        return Feeding(
            *(own or theirs for own, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """From the usual input to this one."""
        images = images[:, ::-1] if self.channel_order == "BGR" else images
        if not (self.input_mean or self.input_std):
            return images
        mean, std = (
            np.array(each or [MIDDLE_GREY], np.float32)[:, None, None]
            for each in (self.input_mean, self.input_std)
        )
        return (images * MIDDLE_GREY + (MIDDLE_GREY - mean)) / std
