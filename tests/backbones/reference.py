"""Each family's forward pass in float64 NumPy. Weights are taken in the order in which they are used."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Network:
    def __init__(self, weights):
        self.remaining = [np.float64(value) for value in weights.values()]

    def take(self):
        return self.remaining.pop(0)

    def conv(self, x, stride=1, padded=True):
        kernel = self.take()
        side = kernel.shape[-1]
        x = np.pad(x, [(0, 0)] * 2 + [(side // 2 * padded,) * 2] * 2)
        windows = sliding_window_view(x, (side, side), (2, 3))[:, :, ::stride, ::stride]
        if kernel.shape[1] == 1:
            return np.einsum("nchwij,cij->nchw", windows, kernel[:, 0])
        return np.einsum("nchwij,ocij->nohw", windows, kernel, optimize=True)

    def norm(self, x):
        scale, shift, mean, variance = (self.take() for _ in range(4))
        return np.moveaxis((np.moveaxis(x, 1, -1) - mean) / np.sqrt(variance + 1e-5) * scale + shift, -1, 1)

    def conv_norm(self, x, stride=1, padded=True):
        return self.norm(self.conv(x, stride, padded))

    def prelu(self, x):
        return np.where(x > 0, x, x * self.take()[:, None, None])

    def layer_norm(self, x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * self.take() + self.take()

    def embed(self, x):
        return self.norm(x.reshape(len(x), -1) @ self.take())


def pooled_stage(net, x):
    x = np.maximum(net.conv_norm(x), 0)
    x = np.pad(x, [(0, 0)] * 2 + [(0, x.shape[-1] % 2)] * 2)
    return sliding_window_view(x, (2, 2), (2, 3))[:, :, ::2, ::2].max((4, 5))


def small_net(net, x):
    for _ in range(4):
        x = pooled_stage(net, x)
    return net.embed(x)


def small_resnet(net, x):
    x = pooled_stage(net, x)
    for _ in range(3):
        x = pooled_stage(net, x)
        x = x + net.conv_norm(np.maximum(net.conv_norm(x), 0))
    return net.embed(x)


def glyph_net(net, x):
    return net.embed(pooled_stage(net, pooled_stage(net, np.maximum(net.conv_norm(x, 2), 0))))


def iresnet18(net, x):
    x = net.prelu(net.conv_norm(x))
    for stride in (2, 1) * 4:
        branch = net.conv_norm(net.prelu(net.conv_norm(net.norm(x))), stride)
        x = branch + (net.conv_norm(x, 2) if stride == 2 else x)
    return net.embed(net.norm(x))


def mobilefacenet(net, x):
    x = net.prelu(net.conv_norm(net.prelu(net.conv_norm(x, 2))))
    for stride in (2, 1, 1, 1, 1, 2, 1, 1, 1, 1, 1, 1, 2, 1, 1):
        branch = net.conv_norm(net.prelu(net.conv_norm(net.prelu(net.conv_norm(x)), stride)))
        x = branch + x if stride == 1 else branch
    return net.embed(net.conv_norm(net.prelu(net.conv_norm(x)), padded=False))


def vit_tiny(net, x):
    positions = net.take()
    x = net.conv(x, 9, padded=False).reshape(len(x), 256, -1).transpose(0, 2, 1) + net.take() + positions
    for _ in range(12):
        qkv = (net.layer_norm(x) @ net.take()).reshape(len(x), -1, 3, 8, 32)
        attention = np.exp(np.einsum("nqhd,nkhd->nhqk", qkv[:, :, 0], qkv[:, :, 1]) / np.sqrt(32))
        mixed = np.einsum("nhqk,nkhd->nqhd", attention / attention.sum(-1, keepdims=True), qkv[:, :, 2])
        x = x + mixed.reshape(x.shape) @ net.take() + net.take()
        x = x + np.clip(net.layer_norm(x) @ net.take() + net.take(), 0, 6) @ net.take() + net.take()
    return net.embed(net.embed(net.layer_norm(x)))


FORWARD = {
    "SmallNet": small_net,
    "SmallResNet": small_resnet,
    "GlyphNet": glyph_net,
    "FresResNet18": iresnet18,
    "MobileFaceNet": mobilefacenet,
    "ViT_tiny": vit_tiny,
}


def forward(backbone, weights, images):
    net = Network(weights)
    embeddings = FORWARD[backbone](net, np.float64(images))
    assert not net.remaining
    return embeddings
