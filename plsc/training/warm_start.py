"""A fresh run before its first step: pretrained weights, and statistics and centres from the data."""

from collections.abc import Mapping

import numpy as np
import paddle

from passes import ir
from plsc import scope
from plsc.backbones.embedder import ScopeEmbedder
from plsc.checkpoint import restoring
from plsc.checkpoint.agreement import on_every_rank
from plsc.checkpoint.restoring import Heartbeat
from plsc.convert.parts import EPSILON, PLACEHOLDER
from plsc.data import Dataset, hashing
from plsc.distributed import job
from plsc.evaluation import Embedder
from plsc.evaluation.embedding import unit_rows
from plsc.head.store import CenterStore
from plsc.settings import Settings
from plsc.training.model import Model
from plsc.training.reporting.console import Console
from plsc.training.resolving import ResolvedRun

_IMAGES_FOR_NORMS = 256
_IMAGES_A_CLASS = 10
_CLASSES_AT_ONCE = 1024


def start(run: ResolvedRun, model: Model, embed: Embedder, console: Console, heartbeat: Heartbeat) -> None:
    """Call on every rank."""
    settings, dataset, kept = run.settings, run.dataset, run.inherited_centers >= 0
    if source := run.pretrained:

        def load() -> None:
            restoring.restore_tensors(
                source, model.constants | source.backbone_weights(), model.backbone_variables
            )
            restoring.inherit_centers(source, run.inherited_centers, model.head.store, heartbeat)

        on_every_rank(load, "load pretrained")
        console.say(f"backbone from {source.path}")
        if count := _fit_placeholder_norms(settings, dataset, model.backbone_variables, heartbeat):
            console.note(f"{count} batch norms that the weights lack were fitted to the data")
    elif settings.freeze_backbone and settings.architecture.is_built_in:
        console.warn("freeze_backbone without pretrained: the backbone keeps its random start values")
    if settings.center_init == "mean":
        console.say("new centres start from their classes' mean embeddings")
        on_every_rank(
            lambda: _center_on_means(settings, dataset, embed, model.head.store, kept), "embed the data"
        )


def _fit_placeholder_norms(
    settings: Settings, dataset: Dataset, names: Mapping[str, str], heartbeat: Heartbeat
) -> int:
    """Give the norms that a conversion made up the data's statistics, and undo that in their scale and bias.

    The network stays the same function. Left as they were, they would change it as soon as it trains.
    """
    empty = np.float32(PLACEHOLDER["_variance"])
    keys = {
        name: key
        for key, name in names.items()
        if key.endswith("._variance") and (scope.read(name) == empty).all()
    }
    if not keys:
        return 0
    copy = ScopeEmbedder(settings.architecture, names)
    layers = {copy.graph.tensors[key].name: key.removesuffix("_variance") for key in keys.values()}
    norms = [op for op in copy.graph.program.global_block().ops if ir.kind(op) == "batch_norm_"]
    inputs = {
        layers[name]: op.operand_source(0)
        for op in norms
        if (name := ir.operand(op, "variance").name) in layers
    }
    with ir.appending_to(copy.graph.program):
        powers = [(x**power).mean([0, *range(2, x.ndim)]) for x in inputs.values() for power in (1, 2)]
        moments = paddle.concat(powers)
    places = np.arange(min(_IMAGES_FOR_NORMS, len(dataset)))
    indices = hashing.shuffled(hashing.stream("norms", settings.seed), places, len(dataset))
    found, counts = [], []
    for part in np.array_split(indices, -(-len(indices) // settings.batch_size)):
        heartbeat()
        if len(images := _readable(dataset, part, settings)[1]):
            found.append(copy.fetch(images, moments))
            counts.append(len(images))
    means = job.all_gather_array(np.average(found, 0, counts)[None])[0][0]
    pieces = iter(np.split(means, np.cumsum([each.shape[0] for each in powers])))
    for layer in inputs:
        mean, squares = next(pieces), next(pieces)
        variance = np.maximum(squares - mean**2, 0)
        scale, bias, old_mean = (scope.read(names[layer + each]) for each in ("weight", "bias", "_mean"))
        new = {"weight": scale * np.sqrt(variance + EPSILON), "bias": bias + scale * (mean - old_mean)}
        for attribute, values in {**new, "_mean": mean, "_variance": variance}.items():
            scope.write(names[layer + attribute], values.astype(np.float32))
    return len(inputs)


def _center_on_means(
    settings: Settings, dataset: Dataset, embed: Embedder, store: CenterStore, kept: np.ndarray
) -> None:
    """Each of this rank's classes gets the direction of its images' mean embedding, unless it is `kept`."""
    for start in store.classes[::_CLASSES_AT_ONCE]:
        stop = min(start + _CLASSES_AT_ONCE, store.classes.stop)
        classes = start + np.flatnonzero(~kept[start:stop])
        indices = dataset.some_images_of(classes, _IMAGES_A_CLASS)
        sums = np.zeros((stop - start, settings.embedding_size), np.float32)
        for at in range(0, len(indices), settings.batch_size):
            read, images = _readable(dataset, indices[at : at + settings.batch_size], settings)
            if len(read):
                np.add.at(
                    sums,
                    dataset.labels_of(read) - start,
                    unit_rows(np.nan_to_num(embed(images), posinf=0, neginf=0)),
                )
        centers, seen = store.current(start, stop)["centers"], sums.any(axis=1)
        # Sub-centres keep their small random start as well, or they could never part.
        centers[seen] = unit_rows(sums[seen])[:, None] + centers[seen] * (settings.sub_centers > 1)
        store.assign(start, {"centers": centers})


def _readable(dataset: Dataset, indices: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    return dataset.images.readable(indices, settings.image_size, settings.resize_filter)
