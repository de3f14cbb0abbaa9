"""Networks small enough to train on a CPU, meant for images of 32 to 64 pixels."""

from itertools import pairwise

import paddle
from paddle import nn

from plsc.backbones.blocks import ConvBackbone, ConvNorm, final_area
from plsc.settings.values import Size


def _pooled_stage(inputs: int, outputs: int, data_format: str) -> nn.Layer:
    return nn.Sequential(
        ConvNorm(inputs, outputs, 3, data_format),
        nn.ReLU(),
        nn.MaxPool2D(2, ceil_mode=True, data_format=data_format),
    )


class _Residual(nn.Layer):
    def __init__(self, channels: int, data_format: str) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            ConvNorm(channels, channels, 3, data_format),
            nn.ReLU(),
            ConvNorm(channels, channels, 3, data_format),
        )

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x + self.branch(x)


class SmallNet(ConvBackbone):
    """Four stages of a 3x3 convolution with 64 channels, batch norm, ReLU and max pooling."""

    def __init__(self, embedding_size: int, image_size: Size, dropout: float, data_format: str) -> None:
        body = [_pooled_stage(inputs, 64, data_format) for inputs in (3, 64, 64, 64)]
        super().__init__(body, 64 * final_area(image_size), embedding_size, dropout, data_format)


class SmallResNet(ConvBackbone):
    """SmallNet made wider, with a residual unit after each stage but the first."""

    def __init__(self, embedding_size: int, image_size: Size, dropout: float, data_format: str) -> None:
        widths = (64, 96, 128, 128)
        body = [_pooled_stage(3, widths[0], data_format)]
        for inputs, outputs in pairwise(widths):
            body += [_pooled_stage(inputs, outputs, data_format), _Residual(outputs, data_format)]
        super().__init__(body, widths[-1] * final_area(image_size), embedding_size, dropout, data_format)


class GlyphNet(ConvBackbone):
    """For characters and words: a strided 5x5 convolution and two stages. It keeps a finer grid."""

    def __init__(self, embedding_size: int, image_size: Size, dropout: float, data_format: str) -> None:
        body = [nn.Sequential(ConvNorm(3, 32, 5, data_format, stride=2), nn.ReLU())]
        body += [_pooled_stage(32, 64, data_format), _pooled_stage(64, 128, data_format)]
        super().__init__(body, 128 * final_area(image_size, 3), embedding_size, dropout, data_format)
