"""How an image becomes a network's input."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from plsc.declarations import default
from plsc.declarations.values import Size, shown_size

# Every embedder and exported model takes the standard input: RGB, channels first, (pixel - this) / this.
MIDDLE_GREY = 127.5
# The fields of `Preprocessing` that are settings of the same name.
INPUT_SETTINGS = ("image_size", "resize_filter", "channel_order", "input_mean", "input_std")


@dataclass(frozen=True)
class Preprocessing:
    image_size: Size = default("image_size")
    resize_filter: str = default("resize_filter")
    # The network itself gets (pixel - input_mean) / input_std, with its channels in this order.
    channel_order: str = default("channel_order")
    input_mean: tuple[float, ...] = (MIDDLE_GREY,)
    input_std: tuple[float, ...] = (MIDDLE_GREY,)
    mirror: bool = False  # The embedding of the mirror image is added.

    def __post_init__(self) -> None:
        for name in ("input_mean", "input_std"):
            values = tuple(getattr(self, name))
            object.__setattr__(self, name, values[:1] if len(set(values)) == 1 else values)

    def describe(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in each) for each in (self.input_mean, self.input_std))
        return (
            f"{shown_size(self.image_size)} {self.channel_order} pixels ({self.resize_filter} resizing), "
            f"mean {mean}, standard deviation {std}"
        )

    @property
    def is_standard(self) -> bool:
        return self.channel_order == "RGB" and {*self.input_mean, *self.input_std} == {MIDDLE_GREY}

    def factor_and_shift(self) -> tuple[Any, Any]:
        """float32 `[1, channels, 1, 1]`. They turn the standard input, reordered, into the network's."""
        mean, std = (np.reshape(each, (1, -1, 1, 1)) for each in (self.input_mean, self.input_std))
        return np.float32(MIDDLE_GREY / std), np.float32((MIDDLE_GREY - mean) / std)

    def from_standard(self, images: np.ndarray) -> np.ndarray:
        if self.is_standard:
            return images
        factor, shift = self.factor_and_shift()
        return (images[:, ::-1] if self.channel_order == "BGR" else images) * factor + shift
