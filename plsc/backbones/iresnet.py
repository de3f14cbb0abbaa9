"""The residual network of the ArcFace paper, which arcface_paddle calls FresResNet."""

from collections.abc import Sequence

import paddle
from paddle import nn

from plsc.backbones.blocks import ConvBackbone, ConvNorm, final_area
from plsc.settings.values import Size


class SqueezeExcitation(nn.Layer):
    """Weighs each channel by a function of all channels' means."""

    def __init__(self, channels: int, data_format: str) -> None:
        super().__init__()
        self.axes = [2, 3] if data_format == "NCHW" else [1, 2]
        self.squeeze = nn.Conv2D(channels, channels // 16, 1, bias_attr=False, data_format=data_format)
        self.excite = nn.Conv2D(channels // 16, channels, 1, bias_attr=False, data_format=data_format)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        hidden = nn.functional.relu(self.squeeze(x.mean(self.axes, keepdim=True)))
        return x * nn.functional.sigmoid(self.excite(hidden))


class Unit(nn.Layer):
    """Norm, conv, norm, PReLU, conv, norm, added to the input. The second conv carries the stride."""

    def __init__(
        self, inputs: int, outputs: int, stride: int, data_format: str, squeezes: bool = False
    ) -> None:
        super().__init__()
        layers = [
            nn.BatchNorm2D(inputs, data_format=data_format),
            ConvNorm(inputs, outputs, 3, data_format),
            nn.PReLU(outputs, data_format=data_format),
            ConvNorm(outputs, outputs, 3, data_format, stride=stride),
        ]
        if squeezes:
            layers.append(SqueezeExcitation(outputs, data_format))
        self.branch = nn.Sequential(*layers)
        self.shortcut = (
            ConvNorm(inputs, outputs, 1, data_format, stride=stride) if stride > 1 else nn.Identity()
        )

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.branch(x) + self.shortcut(x)


class IResNet(ConvBackbone):
    def __init__(
        self,
        units: Sequence[int],
        embedding_size: int,
        image_size: Size,
        dropout: float,
        data_format: str,
        squeezes: bool = False,
    ) -> None:
        channels = 64
        body = [ConvNorm(3, channels, 3, data_format), nn.PReLU(channels, data_format=data_format)]
        for width, count in zip((64, 128, 256, 512), units, strict=True):
            first = Unit(channels, width, 2, data_format, squeezes)
            others = [Unit(width, width, 1, data_format, squeezes) for _ in range(count - 1)]
            body.append(nn.Sequential(first, *others))
            channels = width
        body.append(nn.BatchNorm2D(channels, data_format=data_format))
        super().__init__(body, channels * final_area(image_size), embedding_size, dropout, data_format)
