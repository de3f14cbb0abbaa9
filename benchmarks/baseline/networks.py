"""The trainer's IResNet and GlyphNet in PyTorch. Only PyTorch is imported."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.BatchNorm2d(inputs),
            nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.PReLU(outputs),
            nn.Conv2d(outputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


class IResNet(nn.Module):
    """Each stage halves the `side` and doubles the `width`. An embedding is as long as the last is wide."""

    def __init__(self, stages: Sequence[int], width: int, side: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width), nn.PReLU(width)
        )
        self.units = nn.Sequential()
        self.dim = width
        for stage, count in enumerate(stages):
            self.units.append(Unit(self.dim, width << stage, 2))
            self.dim = width << stage
            self.units.extend(Unit(self.dim, self.dim, 1) for _ in range(count - 1))
        self.norm = nn.BatchNorm2d(self.dim)
        features = self.dim * (side >> len(stages)) ** 2
        self.tail = nn.Sequential(
            nn.Flatten(), nn.Linear(features, self.dim, bias=False), nn.BatchNorm1d(self.dim)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.tail(self.norm(self.units(self.stem(x))))


class GlyphNet(nn.Module):
    """Its tensors have the names of the trainer's."""

    def __init__(self, embedding_size: int, height: int, width: int) -> None:
        super().__init__()
        pool = nn.MaxPool2d(2, ceil_mode=True)
        self.body = nn.Sequential(
            nn.Sequential(_conv_norm(3, 32, 5, 2), nn.ReLU(inplace=True)),
            nn.Sequential(_conv_norm(32, 64, 3, 1), nn.ReLU(inplace=True), pool),
            nn.Sequential(_conv_norm(64, 128, 3, 1), nn.ReLU(inplace=True), pool),
        )
        self.linear = nn.Linear(128 * (height // 8) * (width // 8), embedding_size, bias=False)
        self.norm = nn.BatchNorm1d(embedding_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.linear(self.body(images).flatten(1)))


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs)))
