"""Within-class whitening, which shrinks the directions in which the images of one class differ.

It is a linear map of the embeddings, so it goes into the last linear layer and the network stays as it is.
"""

from collections.abc import Callable

import numpy as np

from plsc import scope
from plsc.backbones.registry import EPSILON
from plsc.checkpoint.agreement import on_every_rank, on_first_rank
from plsc.evaluation import Embedder
from plsc.evaluation.embedding import unit_rows
from plsc.process import using_paddle
from plsc.training.program import TrainingProgram
from plsc.training.resolving import ResolvedRun
from plsc.training.warm_start import center_on_means, embedded_batches

_MOST_CLASSES = 256
_IMAGES_A_CLASS = 8
# A few images measure few directions, so each direction gets this many times the mean variance as well.
_SHRINKAGE = 2
_TENSORS = ("linear.weight", "norm.weight", "norm.bias", "norm._mean", "norm._variance")


def whiten(run: ResolvedRun, program: TrainingProgram, embed: Embedder, is_kept: Callable[[], bool]) -> bool:
    """If `is_kept` accepts the whitened backbone, the centres follow it. Call on every rank."""
    program.share_statistics()
    embeddings, labels = map(np.array, on_first_rank(lambda: _embedded_sample(run, embed), "embed the data"))
    matrix = _whitening(embeddings, labels)
    if matrix is None:
        return False
    names = [program.backbone_variables[key] for key in _TENSORS]
    store = program.head.store
    before = [scope.read(name) for name in names]
    after = _folded(matrix, embeddings @ matrix, before)
    _write(names, after)
    try:
        is_wanted = is_kept()
    finally:
        _write(names, before)
    if is_wanted:
        _write(names, after)
        # The same map would magnify the parts of a centre that lie where no embedding does.
        on_every_rank(
            lambda: center_on_means(run.settings, run.dataset, embed, store, None), "embed the data"
        )
    return is_wanted


def _embedded_sample(run: ResolvedRun, embed: Embedder) -> tuple[list[list[float]], list[int]]:
    dataset = run.dataset
    classes = np.unique(dataset.labels_of(np.arange(_MOST_CLASSES) * len(dataset) // _MOST_CLASSES))
    indices = dataset.some_images_of(classes, _IMAGES_A_CLASS)
    embeddings = []
    labels = []
    for own_labels, rows in embedded_batches(run.settings, dataset, embed, indices):
        embeddings += rows.tolist()
        labels += own_labels.tolist()
    return embeddings, labels


def _whitening(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """The matrix, which keeps the embeddings' mean square. None if no class has two different images."""
    if not len(labels) or not np.isfinite(embeddings).all():
        return None
    rows = unit_rows(embeddings).astype(np.float64)
    within = np.concatenate([rows[labels == each] - rows[labels == each].mean(0) for each in set(labels)])
    scatter = within.T @ within / len(rows)
    if np.trace(scatter) < 1e-8:
        return None
    # What all embeddings have in common tells no two classes apart either.
    variances, directions = np.linalg.eigh(scatter + np.outer(rows.mean(0), rows.mean(0)))
    variances += _SHRINKAGE * np.trace(scatter) / len(scatter)
    matrix = directions / np.sqrt(variances) @ directions.T
    return matrix * np.linalg.norm(embeddings) / np.linalg.norm(embeddings @ matrix)


def _folded(matrix: np.ndarray, whitened: np.ndarray, tensors: list[np.ndarray]) -> list[np.ndarray]:
    """The norm gets the statistics of the `whitened` sample, which it needs if it ever trains again."""
    weight, scale, bias, mean, variance = (each.astype(np.float64) for each in tensors)
    factor = scale / np.sqrt(variance + EPSILON)
    shift = (bias - mean * factor) @ matrix
    center = whitened.mean(0)
    spread = whitened.var(0)
    return [weight * factor @ matrix, np.sqrt(spread + EPSILON), center, center - shift, spread]


@using_paddle()
def _write(names: list[str], tensors: list[np.ndarray]) -> None:
    for name, values in zip(names, tensors, strict=True):
        scope.write(name, values.astype(np.float32))
