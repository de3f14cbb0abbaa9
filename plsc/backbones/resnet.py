"""The residual network of He et al., as timm and transformers publish it, with its pooled features."""

from collections.abc import Sequence

import paddle
from paddle import nn

from plsc.backbones.blocks import ConvNorm, projection


def _chain(layers: Sequence[nn.Layer]) -> list[nn.Layer]:
    """With a ReLU between each two."""
    chained = list(layers[:1])
    for layer in layers[1:]:
        chained += [nn.ReLU(), layer]
    return chained


class Unit(nn.Layer):
    def __init__(self, branch: Sequence[nn.Layer], shortcut: Sequence[nn.Layer]) -> None:
        super().__init__()
        self.branch = nn.Sequential(*_chain(branch))
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return nn.functional.relu(self.branch(x) + self.shortcut(x))


class ResNet(nn.Layer):
    """The defaults are ResNet-50's.

    `depths`, `widths`, `bottlenecks` and `strides` have an entry for each stage. Without `bottlenecks`, a
    unit is two 3x3 convolutions. `stem` has the channels of one 7x7 convolution, or of several 3x3 ones.
    """

    def __init__(
        self,
        embedding_size: int,
        dropout: float,
        data_format: str,
        depths: Sequence[int] = (3, 4, 6, 3),
        widths: Sequence[int] = (256, 512, 1024, 2048),
        bottlenecks: Sequence[int] = (64, 128, 256, 512),
        strides: Sequence[int] = (1, 2, 2, 2),
        stem: Sequence[int] = (64,),
        groups: int = 1,
        strides_first: bool = False,  # A bottleneck's first convolution has the stride, and not its second.
        pools_shortcut: bool = False,  # A shortcut averages in place of its convolution's stride.
    ) -> None:
        super().__init__()
        self.channels_last = data_format == "NHWC"

        def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Layer:
            return ConvNorm(inputs, outputs, kernel, data_format, stride=stride, groups=groups)

        def unit(inputs: int, inner: int, outputs: int, stride: int) -> nn.Layer:
            if inner:
                first, second = (stride, 1) if strides_first else (1, stride)
                branch = [
                    conv(inputs, inner, 1, first),
                    conv(inner, inner, 3, second, groups),
                    conv(inner, outputs, 1),
                ]
            else:
                branch = [conv(inputs, outputs, 3, stride), conv(outputs, outputs, 3)]
            if stride > 1 and pools_shortcut:
                pool = nn.AvgPool2D(2, stride, ceil_mode=True, data_format=data_format)
                return Unit(branch, [pool, conv(inputs, outputs, 1)])
            if stride == 1 and inputs == outputs:
                return Unit(branch, [])
            return Unit(branch, [conv(inputs, outputs, 1, stride)])

        stem_kernel = 7 if len(stem) == 1 else 3
        first = [
            conv(inputs, outputs, stem_kernel, stride=2 if number == 0 else 1)
            for number, (inputs, outputs) in enumerate(zip((3, *stem), stem, strict=False))
        ]
        self.stem = nn.Sequential(*_chain(first), nn.ReLU(), nn.MaxPool2D(3, 2, 1, data_format=data_format))
        channels = stem[-1]
        stages = []
        inner_widths = bottlenecks or [0] * len(depths)
        for depth, inner, width, stride in zip(depths, inner_widths, widths, strides, strict=True):
            units = [unit(channels, inner, width, stride)]
            stages.append(nn.Sequential(*units, *(unit(width, inner, width, 1) for _ in range(depth - 1))))
            channels = width
        self.stages = nn.Sequential(*stages)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.projection = projection(channels, embedding_size)

    def forward(self, image: paddle.Tensor) -> paddle.Tensor:
        x = self.stages(self.stem(image.transpose([0, 2, 3, 1]) if self.channels_last else image))
        return self.projection(self.dropout(x.mean([1, 2] if self.channels_last else [2, 3])))
