"""The vision transformer of Dosovitskiy et al., with what DINOv2 and CLIP add to it."""

from collections.abc import Callable, Sequence

import numpy as np
import paddle
from paddle import nn

from plsc.backbones.blocks import projection
from plsc.backbones.vit import Attention, Block, linear, small_normal
from plsc.errors import UserError
from plsc.settings.values import Size, shown_size, sides


def _swiglu(x: paddle.Tensor) -> paddle.Tensor:
    gate, values = x.split(2, axis=-1)
    return nn.functional.silu(gate) * values


ACTIVATIONS: dict[str, Callable[[paddle.Tensor], paddle.Tensor]] = {
    "gelu": nn.functional.gelu,
    "tanh_gelu": lambda x: nn.functional.gelu(x, approximate=True),
    "quick_gelu": lambda x: x * nn.functional.sigmoid(1.702 * x),
    "relu": nn.functional.relu,
    "swiglu": _swiglu,
}


class Activation(nn.Layer):
    def __init__(self, name: str) -> None:
        super().__init__()
        if name not in ACTIVATIONS:
            raise UserError(f"activation is {name!r}, but should be one of {', '.join(ACTIVATIONS)}")
        self.function = ACTIVATIONS[name]

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.function(x)


class LayerScale(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x * self.weight


def bicubic_weights(old: int, new: int, antialias: bool) -> np.ndarray:
    """`[new, old]`: how PyTorch's `interpolate` resamples one axis, without `align_corners`."""
    if antialias:
        slope = -0.5
        stretch = max(old / new, 1)
        sources = np.arange(old)
    else:
        slope = -0.75
        stretch = 1
        sources = np.arange(-2, old + 2)
    x = np.abs(sources + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / stretch
    near = ((slope + 2) * x - slope - 3) * x * x + 1
    far = slope * (((x - 5) * x + 8) * x - 4)
    weights = np.select([x < 1, x < 2], [near, far])
    # With antialiasing, the taps beyond the edge are left out. Without it, they repeat the edge.
    weights = weights @ np.eye(old)[sources.clip(0, old - 1)]
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


class ViT(nn.Layer):
    """The defaults are ViT-B/16's. The features are the class token after the last norm.

    `positions` is learned on `grid`, and resampled to the image's patches in each pass, so the weights fit
    any image size. `dropout` is the rate of stochastic depth in the last block.
    """

    def __init__(
        self,
        embedding_size: int,
        image_size: Size,
        dropout: float,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        hidden: int = 3072,
        patch: int = 16,
        grid: Sequence[int] = (14, 14),
        antialias: bool = False,
        registers: int = 0,
        epsilon: float = 1e-6,
        activation: str = "gelu",
        qkv_bias: bool = True,
        layer_scale: bool = False,
        first_norm: bool = False,
        mean_pool: bool = False,  # The last norm gets the mean of the patches in place of the class token.
    ) -> None:
        super().__init__()
        if min(sides(image_size)) < patch:
            raise UserError(
                f"image_size {shown_size(image_size)} is smaller than a ViT's patch of {patch} pixels"
            )
        self.grid = list(grid)
        self.wanted = [side // patch for side in sides(image_size)]
        self.antialias = antialias
        self.mean_pool = mean_pool
        self.tokens = self.create_parameter([1, 1 + registers, width], default_initializer=small_normal())
        self.positions = self.create_parameter([*grid, width], default_initializer=small_normal())
        self.patches = nn.Conv2D(3, width, patch, stride=patch, weight_attr=small_normal())
        self.first_norm = nn.LayerNorm(width, epsilon) if first_norm else nn.Identity()

        def branch(*layers: nn.Layer) -> list[nn.Layer]:
            whole = [nn.LayerNorm(width, epsilon), *layers]
            if layer_scale:
                whole.append(LayerScale(width))
            return whole

        widened = 2 * hidden if activation == "swiglu" else hidden
        blocks = (
            Block(
                branch(Attention(width, heads, qkv_bias)),
                branch(linear(width, widened), Activation(activation), linear(hidden, width)),
                dropout * index / max(depth - 1, 1),
            )
            for index in range(depth)
        )
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width, epsilon)
        self.projection = projection(width, embedding_size)

    def forward(self, image: paddle.Tensor) -> paddle.Tensor:
        x = self.patches(image).flatten(2).transpose([0, 2, 1]) + self._resampled_positions()
        x = self.first_norm(paddle.concat([paddle.zeros_like(x[:, :1]) + self.tokens, x], axis=1))
        for number, block in enumerate(self.blocks, 1):
            x = block(x, only_first=number == len(self.blocks) and not self.mean_pool)
        pooled = x[:, self.tokens.shape[1] :].mean(1) if self.mean_pool else x[:, 0]
        return self.projection(self.norm(pooled))

    def _resampled_positions(self) -> paddle.Tensor:
        positions = self.positions
        width = self.positions.shape[-1]
        if self.wanted != self.grid:
            rows, columns = (
                paddle.assign(bicubic_weights(old, new, self.antialias))
                for old, new in zip(self.grid, self.wanted, strict=True)
            )
            with paddle.amp.auto_cast(enable=False):
                positions = paddle.matmul(rows, positions.flatten(1)).reshape([-1, self.grid[1], width])
                positions = paddle.matmul(columns, positions)
        return positions.reshape([-1, width])
