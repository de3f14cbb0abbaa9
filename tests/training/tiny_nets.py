"""Backbones that cost next to nothing."""

import os

from paddle import nn

from plsc.backbones.blocks import ConvBackbone, ConvNorm, final_area
from plsc.backbones.iresnet import Unit
from plsc.backbones.vit import VisionTransformer


class TinyNet(nn.Layer):
    """Has batch norm and dropout. With TINY_NET_POISON set, every step of its program is non-finite."""

    def __init__(self, embedding_size, image_size, dropout):
        super().__init__()
        self.hidden = nn.Linear(3 * image_size**2, 16, bias_attr=False)
        self.norm = nn.BatchNorm1D(16)
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(16, embedding_size)

    def forward(self, images):
        hidden = self.hidden(images.flatten(1)) * float(os.environ.get("TINY_NET_POISON", 1))
        return self.out(self.dropout(self.norm(hidden).tanh()))


class LinearNet(nn.Layer):
    """Gives the same result however the batch is split over ranks."""

    def __init__(self, embedding_size, image_size):
        super().__init__()
        self.out = nn.Linear(3 * image_size**2, embedding_size)

    def forward(self, images):
        return self.out(images.flatten(1))


class SmoothNet(ConvBackbone):
    """Has no ReLU or max pooling, at whose corners a rounding error sends two runs different ways."""

    def __init__(self, embedding_size, image_size, data_format):
        body = [
            ConvNorm(3, 16, 3, data_format, stride=2),
            nn.Tanh(),
            ConvNorm(16, 16, 3, data_format),
            nn.Tanh(),
        ]
        super().__init__(body, 16 * (image_size // 2) ** 2, embedding_size, 0, data_format)


class BehindANorm(nn.Layer):
    def __init__(self, offset):
        super().__init__()
        self.offset = offset
        self.norm = nn.BatchNorm1D(3 * 8 * 8)

    def forward(self, image):
        return self.norm(image.flatten(1) + self.offset)


class TinyIResNet(ConvBackbone):
    """Three of IResNet's units, narrow enough for the simulated GPU."""

    def __init__(self, embedding_size, image_size, data_format):
        body = [ConvNorm(3, 8, 3, data_format), nn.PReLU(8, data_format=data_format)]
        body += [Unit(8, 16, 2, data_format), Unit(16, 16, 1, data_format), Unit(16, 16, 1, data_format)]
        super().__init__(body, 16 * final_area(image_size, 1), embedding_size, 0.0, data_format)


class TinyViT(VisionTransformer):
    def __init__(self, embedding_size, image_size, dropout):
        super().__init__(32, 2, embedding_size, image_size, dropout)
