"""How an image, or an array of a user's own data, becomes a network's input."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plsc.errors import UserError
from plsc.settings import Settings, default
from plsc.settings.groups import PRESETS
from plsc.settings.values import Size, shown_size, sides

# Every embedder and exported model takes the standard input: RGB, channels first, (pixel - this) / this.
MIDDLE_GREY = 127.5
# The fields of `Preprocessing` that are settings of the same name.
FRAMING_SETTINGS = ("resize_mode", "crop_share", "crop_rounding")
RESIZE_SETTINGS = ("resize_filter", *FRAMING_SETTINGS)
INPUT_SETTINGS = ("image_size", *RESIZE_SETTINGS, "channel_order", "input_mean", "input_std")
# What a user can say about a model from another project.
MODEL_SETTINGS = ("preprocessing", *INPUT_SETTINGS, "output_name")


def with_preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """Replace `preprocessing` by its preset's fields. Another colour order reverses the preset's levels."""
    rest = {name: value for name, value in given.items() if name != "preprocessing"}
    preset = dict(PRESETS.get(given.get("preprocessing") or "", {}))
    if preset and rest.get("channel_order", preset["channel_order"]) != preset["channel_order"]:
        preset |= {name: preset[name][::-1] for name in ("input_mean", "input_std")}
    return preset | rest


class UnknownInput(UserError):
    def __init__(self, model: Path) -> None:
        super().__init__(
            f"{model} does not say how its input is normalised. Give --preprocessing insightface (RGB, -1 to "
            "1), adaface (BGR, -1 to 1), imagenet or raw (0 to 255), or else --input_mean and --input_std"
        )


class UnknownOutput(UserError):
    """Several outputs of a model could be the embedding."""


class Resizing(NamedTuple):
    """The values of `RESIZE_SETTINGS`."""

    resize_filter: str = default("resize_filter")
    resize_mode: str = default("resize_mode")
    crop_share: float = default("crop_share")
    crop_rounding: str = default("crop_rounding")

    def __str__(self) -> str:
        if self.crop_share < 1:
            verb = "stretching" if self.resize_mode == "stretch" else "resizing"
            return f"{self.resize_filter} {verb} to {1 / self.crop_share:.3g} times the size, centre crop"
        if self.resize_mode == "crop":
            return f"{self.resize_filter} resizing, centre crop"
        return f"{self.resize_filter} resizing"


@dataclass(frozen=True)
class ArrayKind:
    """The input of a network that takes arrays as they are. The limits are those of its training data."""

    dtype: str
    shape: tuple[int, ...]
    low: float = field(default=0, compare=False)
    high: float = field(default=1, compare=False)

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def is_rgb(self) -> bool:
        return self.dtype == "uint8" and self.shape[2:] == (3,)

    def examples(self, count: int) -> np.ndarray:
        """Users' galleries hold embeddings of these, so they must never change."""
        shares = np.random.RandomState(0).random_sample((count, *self.shape))
        if self.dtype == "float32":
            return (self.low + shares * (self.high - self.low)).astype(np.float32)
        return np.floor(self.low + shares * (self.high - self.low + 1)).astype(self.dtype)


@dataclass(frozen=True)
class Preprocessing:
    image_size: Size = default("image_size")
    resize_filter: str = default("resize_filter")
    resize_mode: str = default("resize_mode")
    crop_share: float = default("crop_share")
    crop_rounding: str = default("crop_rounding")
    # The network itself gets (pixel - input_mean) / input_std, with its channels in this order.
    channel_order: str = default("channel_order")
    input_mean: tuple[float, ...] = (MIDDLE_GREY,)
    input_std: tuple[float, ...] = (MIDDLE_GREY,)
    mirror: bool = False  # The embedding of the mirror image is added.
    array: ArrayKind | None = None  # If it is set, the network takes no images, and the rest means nothing.

    def __post_init__(self) -> None:
        for name in ("input_mean", "input_std"):
            values = tuple(getattr(self, name))
            object.__setattr__(self, name, values[:1] if len(set(values)) == 1 else values)

    @classmethod
    def of(cls, settings: Settings) -> "Preprocessing":
        values = {name: getattr(settings, name) for name in INPUT_SETTINGS}
        return cls(**values, mirror=settings.random_mirror, array=settings.input_array)

    def describe(self) -> str:
        if self.array:
            return f"arrays of {self.array}"
        mean, std = (",".join(f"{value:g}" for value in each) for each in (self.input_mean, self.input_std))
        return (
            f"{shown_size(self.image_size)} {self.channel_order} pixels ({self.resizing}), "
            f"mean {mean}, standard deviation {std}"
        )

    @property
    def resizing(self) -> Resizing:
        return Resizing(*(getattr(self, name) for name in RESIZE_SETTINGS))

    @property
    def framing(self) -> dict[str, Any]:
        """The settings that decide which part of an image the network sees."""
        return {name: getattr(self, name) for name in FRAMING_SETTINGS}

    @property
    def is_standard(self) -> bool:
        return self.channel_order == "RGB" and {*self.input_mean, *self.input_std} == {MIDDLE_GREY}

    @property
    def batch_type(self) -> tuple[list[int], str]:
        """The shape and the dtype of what an embedder takes."""
        if self.array:
            return [-1, *self.array.shape], self.array.dtype
        return [-1, 3, *sides(self.image_size)], "float32"

    def examples(self, count: int) -> np.ndarray:
        """A batch of noise for an embedder."""
        kind = self.array or ArrayKind("float32", (3, *sides(self.image_size)), -1, 1)
        return kind.examples(count)

    def factor_and_shift(self) -> tuple[Any, Any]:
        """float32 `[1, channels, 1, 1]`. They turn the standard input, reordered, into the network's."""
        mean, std = (np.reshape(each, (1, -1, 1, 1)) for each in (self.input_mean, self.input_std))
        return np.float32(MIDDLE_GREY / std), np.float32((MIDDLE_GREY - mean) / std)

    def from_standard(self, images: np.ndarray) -> np.ndarray:
        if self.is_standard:
            return images
        factor, shift = self.factor_and_shift()
        if self.channel_order == "BGR":
            images = images[:, ::-1]
        return images * factor + shift
