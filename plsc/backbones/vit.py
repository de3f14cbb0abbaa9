"""A vision transformer for faces: 9-pixel patches, no class token, and an embedding of all the tokens."""

import math

import paddle
from paddle import nn

from passes import ir
from plsc.declarations.values import Size, sides
from plsc.errors import UserError

_PATCH = 9
HEADS = 8


def small_normal() -> nn.initializer.Initializer:
    return nn.initializer.TruncatedNormal(std=0.02)


class Linear(nn.Linear):
    """Under mixed precision, Paddle's own would widen its result to the float32 of its bias."""

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        product = paddle.matmul(x, self.weight)
        return product if self.bias is None else product + ir.cast(self.bias, product.dtype)


def linear(inputs: int, outputs: int, *, bias: bool = True) -> nn.Layer:
    return Linear(inputs, outputs, weight_attr=small_normal(), bias_attr=None if bias else False)


def plain_attention(heads: paddle.Tensor) -> paddle.Tensor:
    """From queries, keys and values as [batch, tokens, 3 * heads, width] to [batch, tokens, heads, width]."""
    query, key, value = heads.transpose([0, 2, 1, 3]).split(3, axis=1)
    logits = paddle.matmul(query * heads.shape[-1] ** -0.5, key, transpose_y=True)
    with paddle.amp.auto_cast(enable=False):  # The kernel sums in float32 by itself.
        weights = nn.functional.softmax(logits)
    return paddle.matmul(weights, value).transpose([0, 2, 1, 3])


def fused_attention(heads: paddle.Tensor) -> paddle.Tensor:
    """The same in one GPU kernel, for half precision."""
    # No seed, mask, dropout or causality. Paddle's function of this name may choose another op.
    return ir.ops.flash_attn(*heads.split(3, axis=2), None, None, 0.0, False, False, False, "")[0]


class Attention(nn.Layer):
    is_fused = False

    def __init__(self, width: int, heads: int = HEADS, bias: bool = False) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.qkv = linear(width, 3 * width, bias=bias)
        self.project = linear(width, width)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        tokens = x.shape[1]
        heads = self.qkv(x).reshape([-1, tokens, 3 * self.heads, self.width // self.heads])
        attend = fused_attention if self.is_fused and heads.dtype != paddle.float32 else plain_attention
        return self.project(attend(heads).reshape([-1, tokens, self.width]))


class Block(nn.Layer):
    def __init__(self, attention: list[nn.Layer], perceptron: list[nn.Layer], drop_rate: float) -> None:
        super().__init__()
        self.drop_rate = drop_rate
        self.attention, self.perceptron = nn.Sequential(*attention), nn.Sequential(*perceptron)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        x = x + self._drop_whole_images(self.attention(x))
        return x + self._drop_whole_images(self.perceptron(x))

    def _drop_whole_images(self, branch: paddle.Tensor) -> paddle.Tensor:
        if not (self.training and self.drop_rate):
            return branch
        return branch * nn.functional.dropout(paddle.ones_like(branch[:, :1, :1]), self.drop_rate)


class VisionTransformer(nn.Layer):
    """`dropout` is the rate of stochastic depth, which rises from 0 in the first block to it in the last."""

    def __init__(self, width: int, depth: int, embedding_size: int, image_size: Size, dropout: float) -> None:
        super().__init__()
        if min(sides(image_size)) < _PATCH:
            raise UserError(f"image_size {image_size} is smaller than a ViT's patch of {_PATCH} pixels")
        tokens = math.prod(side // _PATCH for side in sides(image_size))
        self.patches = nn.Conv2D(3, width, _PATCH, stride=_PATCH, weight_attr=small_normal())
        self.positions = self.create_parameter([1, tokens, width], default_initializer=small_normal())
        blocks = (
            Block(
                [nn.LayerNorm(width), Attention(width)],
                [nn.LayerNorm(width), linear(width, 4 * width), nn.ReLU6(), linear(4 * width, width)],
                dropout * index / (depth - 1),
            )
            for index in range(depth)
        )
        self.blocks = nn.Sequential(*blocks)
        self.embed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Flatten(),
            linear(tokens * width, width, bias=False),
            nn.BatchNorm1D(width),
            linear(width, embedding_size, bias=False),
            nn.BatchNorm1D(embedding_size),
        )

    def forward(self, image: paddle.Tensor) -> paddle.Tensor:
        tokens = self.patches(image).flatten(2).transpose([0, 2, 1])
        return self.embed(self.blocks(tokens + self.positions))
