"""Batch norms' statistics, measured on the data before the first step. Call these on every rank."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import paddle

from passes import ir
from plsc import scope
from plsc.backbones.embedder import ScopeEmbedder
from plsc.backbones.freezing import freeze
from plsc.backbones.graph import Graph
from plsc.backbones.network import Network
from plsc.backbones.registry import EPSILON, PLACEHOLDER, Architecture
from plsc.distributed import job
from plsc.errors import UserError
from plsc.process import using_paddle
from plsc.settings.groups import BackboneSettings

Batches = Callable[[], Iterator[np.ndarray]]


def fit_placeholders(architecture: Architecture, names: Mapping[str, str], batches: Batches) -> int:
    """Give the norms that a conversion made up the data's statistics, and undo that in their scale and bias.

    The network stays the same function. Left as they were, they would change it as soon as it trains.
    """
    empty = np.float32(PLACEHOLDER["_variance"])
    keys = {
        key for key, name in names.items() if key.endswith("._variance") and (scope.read(name) == empty).all()
    }
    if not keys:
        return 0
    measured = _measured(ScopeEmbedder(architecture, names), keys, batches)
    for layer, (mean, variance) in measured.items():
        scale, bias, old_mean = (scope.read(names[layer + each]) for each in ("weight", "bias", "_mean"))
        new = {
            "weight": scale * np.sqrt(variance + EPSILON),
            "bias": bias + scale * (mean - old_mean),
            "_mean": mean,
            "_variance": variance,
        }
        for attribute, values in new.items():
            scope.write(names[layer + attribute], values.astype(np.float32))
    return len(measured)


@contextmanager
def as_in_training(
    architecture: Architecture, settings: BackboneSettings, names: Mapping[str, str], batches: Batches
) -> Iterator[None]:
    """Inside, the backbone's evaluation mode gives the embeddings that the first steps will see.

    A norm that trains uses its batch's statistics. Those that it has stored are another dataset's, or none.
    """
    trained: set[str] = set()

    def set_mode(network: Network) -> None:
        freeze(network, settings)
        keys = {value.name: key for key, value in network.tensors().items()}
        for layer in network.layers:
            variance = getattr(layer, "_variance", None)
            key = keys.get(getattr(variance, "name", ""))
            layer.training = layer.training and key is not None
            if key and layer.training:
                trained.add(key)

    copy = ScopeEmbedder(architecture, names, graph=Graph.build(architecture, set_mode))
    new = {
        names[layer + attribute]: values.astype(np.float32)
        for layer, moments in _measured(copy, trained, batches).items()
        for attribute, values in zip(("_mean", "_variance"), moments, strict=True)
    }
    stored = {name: scope.read(name).copy() for name in new}
    for name, values in new.items():
        scope.write(name, values)
    yield
    for name, values in stored.items():
        scope.write(name, values)


def _measured(
    copy: ScopeEmbedder, keys: Collection[str], batches: Batches
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The mean and the variance of the input of each norm whose variance has one of these keys."""
    layers = {copy.graph.tensors[key].name: key.removesuffix("_variance") for key in keys}
    norms = [
        op
        for op in copy.graph.program.global_block().ops
        if ir.kind(op) == "batch_norm_" and ir.operand(op, "variance").name in layers
    ]
    if not norms:
        return {}
    means = []
    variances = []
    with using_paddle(), ir.appending_to(copy.graph.program):
        for op in norms:
            x = op.operand_source(0)
            channels = 1 if op.attrs()["data_format"] == "NCHW" else x.ndim - 1
            axes = [axis for axis in range(x.ndim) if axis != channels]
            mean = x.mean(axes, keepdim=True)
            means.append(mean.flatten())
            variances.append((x - mean).square().mean(axes))
        moments = paddle.stack([paddle.concat(means), paddle.concat(variances)])
    fetched = [(copy.fetch(images, moments), len(images)) for images in batches()]
    if not fetched:
        raise UserError("no image of a sample of the data can be read: see `plsc dataset inspect`")
    found, counts = zip(*fetched, strict=True)
    mean, within = np.average(found, 0, counts)
    variance = within + np.average((np.array(found)[:, 0] - mean) ** 2, 0, counts)
    of_rank_0 = job.all_gather_array(np.stack([mean, variance])[None])[0][0]
    pieces = np.split(of_rank_0, np.cumsum([each.shape[0] for each in means])[:-1], axis=1)
    return {
        layers[ir.operand(op, "variance").name]: tuple(piece) for op, piece in zip(norms, pieces, strict=True)
    }
