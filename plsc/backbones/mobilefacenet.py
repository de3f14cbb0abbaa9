"""MobileFaceNet: inverted bottlenecks, and a global depthwise convolution in place of pooling."""

from collections.abc import Sequence

import paddle
from paddle import nn

from plsc.backbones.blocks import ConvBackbone, ConvNorm, final_sides
from plsc.settings.values import Size

_FEATURES = 512
_GROUPS = 64


class Bottleneck(nn.Layer):
    def __init__(self, inputs: int, outputs: int, wide: int, stride: int, data_format: str) -> None:
        super().__init__()
        self.residual = stride == 1 and inputs == outputs
        self.branch = nn.Sequential(
            ConvNorm(inputs, wide, 1, data_format),
            nn.PReLU(wide, data_format=data_format),
            ConvNorm(wide, wide, 3, data_format, stride=stride, groups=wide),
            nn.PReLU(wide, data_format=data_format),
            ConvNorm(wide, outputs, 1, data_format),
        )

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x + self.branch(x) if self.residual else self.branch(x)


class MobileFaceNet(ConvBackbone):
    """`scale` widens the stages, but not the bottlenecks' insides. `residuals` counts those of each stage."""

    def __init__(
        self,
        embedding_size: int,
        image_size: Size,
        dropout: float,
        data_format: str,
        scale: int = 1,
        residuals: Sequence[int] = (0, 4, 6, 2),
    ) -> None:
        channels = 64 * scale
        body = [ConvNorm(3, channels, 3, data_format, stride=2), nn.PReLU(channels, data_format=data_format)]
        if not residuals[0]:
            body += [
                ConvNorm(channels, channels, 3, data_format, groups=_GROUPS),
                nn.PReLU(channels, data_format=data_format),
            ]
        # A stage's channels, and the inner width of its bottleneck that strides and of its others.
        stages = (64, 0, 128), (64, 128, 128), (128, 256, 256), (128, 512, 256)
        for (width, striding, wide), count in zip(stages, residuals, strict=True):
            if striding:
                body.append(Bottleneck(channels, width * scale, striding, 2, data_format))
            channels = width * scale
            body += [Bottleneck(channels, channels, wide, 1, data_format) for _ in range(count)]
        body += [
            ConvNorm(channels, _FEATURES, 1, data_format),
            nn.PReLU(_FEATURES, data_format=data_format),
            ConvNorm(_FEATURES, _FEATURES, final_sides(image_size), data_format, groups=_FEATURES, padding=0),
        ]
        super().__init__(body, _FEATURES, embedding_size, dropout, data_format)
