"""The residual network of the ArcFace paper, which arcface_paddle calls FresResNet."""

from collections.abc import Sequence

import paddle
from paddle import nn

from plsc.backbones.blocks import ConvBackbone, ConvNorm, final_side


class Unit(nn.Layer):
    """Norm, conv, norm, PReLU, conv, norm, added to the input. The second conv carries the stride."""

    def __init__(self, inputs: int, outputs: int, stride: int, data_format: str) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.BatchNorm2D(inputs, data_format=data_format),
            ConvNorm(inputs, outputs, 3, data_format),
            nn.PReLU(outputs, data_format=data_format),
            ConvNorm(outputs, outputs, 3, data_format, stride=stride),
        )
        self.shortcut = (
            ConvNorm(inputs, outputs, 1, data_format, stride=stride) if stride > 1 else nn.Identity()
        )

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.branch(x) + self.shortcut(x)


class IResNet(ConvBackbone):
    def __init__(
        self, units: Sequence[int], embedding_size: int, image_size: int, dropout: float, data_format: str
    ) -> None:
        channels = 64
        body = [ConvNorm(3, channels, 3, data_format), nn.PReLU(channels, data_format=data_format)]
        for width, count in zip((64, 128, 256, 512), units, strict=True):
            first = Unit(channels, width, 2, data_format)
            body.append(nn.Sequential(first, *(Unit(width, width, 1, data_format) for _ in range(count - 1))))
            channels = width
        body.append(nn.BatchNorm2D(channels, data_format=data_format))
        super().__init__(body, channels * final_side(image_size) ** 2, embedding_size, dropout, data_format)
