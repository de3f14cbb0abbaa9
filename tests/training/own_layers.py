"""Layers as people write them for the dynamic graph."""

import os

import numpy as np
import paddle
from paddle import nn

from tests.training.tiny_nets import LinearNet

START = np.random.default_rng(0).normal(0, 0.05, (48, 8)).astype("float32")


class SetsItsWeights(LinearNet):
    def __init__(self, embedding_size, image_size):
        super().__init__(embedding_size, image_size)
        self.out.set_state_dict({"weight": START, "bias": np.ones(8, "float32")})
        self.second = nn.Linear(8, 8)
        self.third = nn.Linear(8, 8)
        nn.initializer.Constant(0.25)(self.second.weight)
        self.third.weight.set_value(paddle.eye(8))
        self.register_buffer("shift", paddle.arange(8, dtype="float32"))

    def forward(self, images):
        first = super().forward(images)
        return self.third(first + self.second(first)) + self.shift


class HidesItsTensors(LinearNet):
    def __init__(self, embedding_size, image_size):
        super().__init__(embedding_size, image_size)
        self.more = [nn.Linear(8, 8), {"drop": nn.Dropout(0.5), "norm": (nn.BatchNorm1D(8),)}]
        self.mixing = paddle.randn([8, 8])
        self.normed = nn.utils.weight_norm(nn.Linear(8, 8))
        self.register_buffer("calls", paddle.zeros([1]))

    def forward(self, images):
        paddle.assign(self.calls + 1, self.calls)
        hidden = self.more[1]["drop"](self.more[0](super().forward(images)))
        return nn.Linear(8, 8)(self.normed(self.more[1]["norm"][0](hidden) @ self.mixing))


class FailsInEvaluation(LinearNet):
    def forward(self, images):
        return super().forward(images) if self.training else self.whiten(images)


class Blindable(LinearNet):
    def forward(self, images):
        blind = not self.training and "BLIND" in os.environ
        return super().forward(images) * (0 if blind else 1) + blind


class CallsPython(LinearNet):
    def forward(self, images):
        return super().forward(images if self.training else paddle.static.Print(images, first_n=0))


class Huge(LinearNet):
    def __init__(self, embedding_size, image_size):
        super().__init__(embedding_size, image_size)
        self.wide = nn.Linear(2**21, 2**21)


class Constant(LinearNet):
    def forward(self, images):
        return super().forward(images) * 0 + 1
