"""A vision transformer for faces: 9-pixel patches, no class token, and an embedding of all the tokens."""

import math
from collections.abc import Callable

import paddle
from paddle import nn

from passes import ir
from plsc.errors import UserError
from plsc.settings.values import Size, sides

_PATCH = 9
_HEADS = 8


def small_normal() -> nn.initializer.Initializer:
    return nn.initializer.TruncatedNormal(std=0.02)


class Linear(nn.Linear):
    """Under mixed precision, Paddle's own would widen its result to the float32 of its bias."""

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        product = paddle.matmul(x, self.weight)
        return product if self.bias is None else product + ir.cast(self.bias, product.dtype)


def linear(inputs: int, outputs: int, *, bias: bool = True) -> nn.Layer:
    return Linear(inputs, outputs, weight_attr=small_normal(), bias_attr=None if bias else False)


def attend(thirds: paddle.Tensor, heads: int) -> paddle.Tensor:
    """From queries, keys and values as [batch, tokens, 3 * width] to [batch, tokens, width].

    `plsc.fusion.attention` looks for these ops.
    """
    tokens = thirds.shape[1]
    width = thirds.shape[2] // 3
    by_head = thirds.reshape([-1, tokens, 3 * heads, width // heads]).transpose([0, 2, 1, 3])
    query, key, value = by_head.split(3, axis=1)
    logits = paddle.matmul(query * (width // heads) ** -0.5, key, transpose_y=True)
    with paddle.amp.auto_cast(enable=False):  # The kernel sums in float32 by itself.
        weights = nn.functional.softmax(logits)
    return paddle.matmul(weights, value).transpose([0, 2, 1, 3]).reshape([-1, tokens, width])


class Attention(nn.Layer):
    def __init__(self, width: int, heads: int = _HEADS, bias: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = linear(width, 3 * width, bias=bias)
        self.project = linear(width, width)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.project(attend(self.qkv(x), self.heads))


class Block(nn.Layer):
    def __init__(self, attention: list[nn.Layer], perceptron: list[nn.Layer], drop_rate: float) -> None:
        super().__init__()
        self.drop_rate = drop_rate
        self.attention = nn.Sequential(*attention)
        self.perceptron = nn.Sequential(*perceptron)

    def forward(self, x: paddle.Tensor, only_first: bool = False) -> paddle.Tensor:
        """With `only_first`, it gives the first token alone, and spares the perceptron the others."""
        attended = self.attention(x)
        if only_first:
            x = x[:, :1]
            attended = attended[:, :1]
        x = x + self._drop_whole_images(attended)
        return x + self._drop_whole_images(self.perceptron(x))

    def _drop_whole_images(self, branch: paddle.Tensor) -> paddle.Tensor:
        if not (self.training and self.drop_rate):
            return branch
        images = paddle.shape(branch)[0] if branch.shape[0] == -1 else branch.shape[0]
        keep = nn.functional.dropout(paddle.ones([images, 1, 1]), self.drop_rate)
        return branch * ir.cast(keep, branch.dtype)


class PatchMasking:
    """Leaves some of each image's patches out of the blocks, and puts one learnt token in their places.

    It is no Layer, because only training has it. Its token is part of the run's state.
    """

    def __init__(self, share: float, width: int) -> None:
        self._share = share
        self.token = paddle.create_parameter(
            [width], "float32", "mask_token", default_initializer=small_normal()
        )

    def around(
        self, blocks: Callable[[paddle.Tensor], paddle.Tensor], tokens: paddle.Tensor
    ) -> paddle.Tensor:
        images, count, width = tokens.shape
        kept = max(int(count * (1 - self._share)), 1)
        _, chosen = paddle.topk(self.noise([images, count]), kept, largest=False)
        rows = (chosen + paddle.arange(0, images * count, count, "int64").unsqueeze(1)).flatten()
        results = blocks(paddle.gather(tokens.reshape([-1, width]), rows).reshape([images, kept, width]))
        # A patch that was left out gets a row of zeros, and then the token.
        nowhere = paddle.full([images * count], images * kept, "int64")
        places = paddle.scatter(nowhere, rows, paddle.arange(images * kept, dtype="int64"))
        padded = paddle.concat([results.reshape([-1, width]), paddle.zeros([1, width], results.dtype)])
        is_left_out = (places == nowhere).astype(results.dtype).unsqueeze(1)
        filled = paddle.gather(padded, places) + is_left_out * ir.cast(self.token, results.dtype)
        return filled.reshape([images, count, width])

    @staticmethod
    def noise(shape: list[int]) -> paddle.Tensor:
        return paddle.rand(shape)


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
        self.masking: PatchMasking | None = None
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
        if not (self.training and self.masking):
            return self.embed(self.blocks(tokens + self.positions))
        norm, *rest = self.embed
        masked = self.masking.around(lambda kept: norm(self.blocks(kept)), tokens + self.positions)
        return nn.Sequential(*rest)(masked)
