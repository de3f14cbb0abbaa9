"""MobileFaceNet: inverted bottlenecks, and a global depthwise convolution in place of pooling."""

import paddle
from paddle import nn

from plsc.backbones.blocks import ConvBackbone, ConvNorm, final_side

# expansion, channels, bottlenecks, stride of the first
_STAGES = ((2, 64, 5, 2), (4, 128, 1, 2), (2, 128, 6, 1), (4, 128, 1, 2), (2, 128, 2, 1))
_FEATURES = 512


class Bottleneck(nn.Layer):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int, data_format: str) -> None:
        super().__init__()
        wide = inputs * expansion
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
    def __init__(self, embedding_size: int, image_size: int, dropout: float, data_format: str) -> None:
        channels = 64
        body = [
            ConvNorm(3, channels, 3, data_format, stride=2),
            nn.PReLU(channels, data_format=data_format),
            ConvNorm(channels, channels, 3, data_format, groups=channels),
            nn.PReLU(channels, data_format=data_format),
        ]
        for expansion, width, count, stride in _STAGES:
            for index in range(count):
                body.append(Bottleneck(channels, width, expansion, 1 if index else stride, data_format))
                channels = width
        body += [
            ConvNorm(channels, _FEATURES, 1, data_format),
            nn.PReLU(_FEATURES, data_format=data_format),
            ConvNorm(_FEATURES, _FEATURES, final_side(image_size), data_format, groups=_FEATURES, padding=0),
        ]
        super().__init__(body, _FEATURES, embedding_size, dropout, data_format)
