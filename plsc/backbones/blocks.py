"""Pieces that the convolutional backbones share, in either memory layout."""

import math

import paddle
from paddle import nn

from plsc.settings.values import Size, sides


class ConvNorm(nn.Layer):
    """A convolution without bias, padded to keep the size unless told otherwise, and a batch norm."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: Size,
        data_format: str,
        *,
        stride: int = 1,
        groups: int = 1,
        padding: int | None = None,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2D(
            inputs,
            outputs,
            kernel,
            stride=stride,
            padding=sides(kernel)[0] // 2 if padding is None else padding,
            groups=groups,
            bias_attr=False,
            data_format=data_format,
        )
        self.norm = nn.BatchNorm2D(outputs, data_format=data_format)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.norm(self.conv(x))


class ConvBackbone(nn.Layer):
    """`body` in the chosen layout, then its last feature map through a linear layer and a batch norm."""

    def __init__(
        self, body: list[nn.Layer], features: int, embedding_size: int, dropout: float, data_format: str
    ) -> None:
        super().__init__()
        self.channels_last = data_format == "NHWC"
        self.body = nn.Sequential(*body)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.linear = nn.Linear(features, embedding_size, bias_attr=False)
        self.norm = nn.BatchNorm1D(embedding_size)

    def forward(self, image: paddle.Tensor) -> paddle.Tensor:
        if self.channels_last:
            # Going back before flattening makes the linear layer's weights the same in both layouts.
            x = self.body(image.transpose([0, 2, 3, 1])).transpose([0, 3, 1, 2])
        else:
            x = self.body(image)
        return self.norm(self.linear(self.dropout(x.flatten(1))))


def final_sides(image_size: Size, halvings: int = 4) -> tuple[int, int]:
    """Those of the last feature map. Each halving rounds up."""
    height, width = sides(image_size)
    return math.ceil(height / 2**halvings), math.ceil(width / 2**halvings)


def final_area(image_size: Size, halvings: int = 4) -> int:
    return math.prod(final_sides(image_size, halvings))


def projection(features: int, embedding_size: int) -> nn.Layer:
    """From a published network's features to an embedding of another length."""
    if features == embedding_size:
        return nn.Identity()
    return nn.Linear(features, embedding_size, bias_attr=False)
