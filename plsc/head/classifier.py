"""The head as users see it."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from passes import ir, patches
from passes.ir import Value
from plsc.distributed import job, joining
from plsc.errors import UserError
from plsc.head.graph import HeadGraph, draft_of
from plsc.head.options import HeadOptions
from plsc.head.prediction import Prediction, predict
from plsc.head.store import CenterStore
from plsc.settings import default


class LargeScaleClassifier:
    """A margin softmax whose classes are sharded across the ranks and sampled in each step (Partial FC).

    - `num_classes` is the total over all ranks.
    - `loss` is the name of a margin loss, or a function of `cosine` and `norm`.
    - `bias=True` adds a bias to each class's logit. It needs `loss="Softmax"`.
    - Examples whose label is `ignore_index` have no loss and no gradient, and do not count in the mean.
    - The other keywords are the settings of the same names. `sampling_correction` is on by default with
      `loss="Softmax"`.
    """

    def __init__(
        self,
        num_classes: int,
        embedding_size: int = default("embedding_size"),
        sample_ratio: float | None = default("sample_ratio"),
        loss: str | Callable[[Value, Value], Value] = default("loss"),
        **settings: Any,
    ) -> None:
        self._options = HeadOptions.of(
            num_classes=num_classes,
            embedding_size=embedding_size,
            sample_ratio=sample_ratio,
            loss=loss,
            **settings,
        )
        self._graph: HeadGraph | None = None

    def __call__(self, features: Value, labels: Value, weights: Value | None = None) -> Value:
        """Return the mean loss of the global batch, which is the same on every rank. Call it only once.

        - `features` is this rank's `[batch, embedding_size]`. All ranks need the same batch size, above 0.
        - `labels` is int64 `[batch]`. A label out of range is an error on a CPU. On a GPU that check would
          stall every step, so the loss becomes NaN and the step is skipped.
        - `weights` has one non-negative number for each example, and gets no gradient. The loss is then the
          weighted mean, or 0 if all weights are 0.
        """
        joining.require_joined()
        options = self._options
        if self._graph is not None:
            raise UserError(
                "a classifier is called once: concatenate the batches, or make another classifier"
            )
        self._check_features(features)
        batches = {features.shape[0], *labels.shape[:1]} - {-1}
        if len(batches) > 1:
            raise UserError(f"there are {features.shape[0]} features for {labels.shape[0]} labels")
        if 0 in batches:
            raise UserError("a batch must not be empty")
        if weights is not None:
            _check_weights(weights, labels)
        options.check_shards(job.world_size() if options.model_parallel else 1)
        with paddle.amp.auto_cast(enable=False):
            self._graph = HeadGraph(options, features, labels, weights)
        program = paddle.static.default_main_program()
        draft = draft_of(program)
        if not draft.heads:
            patches.after_cloning(program, draft.note_clone)
        draft.heads.append(self._graph)
        return self._graph.loss

    def health(self, apart: int = 1) -> dict[str, Value]:
        """Return values to fetch, by name: `train_accuracy`, `center_angle`, `embedding_norm`,
        `pair_similarity`.

        Call it before `plsc.minimize`. `pair_similarity` compares examples that are `apart` in the batch.
        """
        if self._graph is None or self._graph.store is not None:
            raise UserError("call health() after the classifier, and before plsc.minimize")
        with paddle.amp.auto_cast(enable=False):
            return self._graph.health(apart)

    @property
    def store(self) -> CenterStore:
        """Access to the centres and their optimizer state by ranges of classes, for tables too large to copy.

        - `store.classes` is the range of classes that this rank holds.
        - `store.current(start, stop)` returns up-to-date arrays by name, such as `centers` and `momentum`.
        - `store.assign(start, values)` writes such arrays.

        With `bias=True`, a centre has 8 more columns, and the first of them is the bias.
        """
        if self._graph is None or self._graph.store is None:
            raise UserError("the centres are laid out by plsc.minimize: call it first")
        return self._graph.store

    def centers(self) -> np.ndarray:
        """Return this rank's up-to-date centres, as float32 `[classes, dim]` or `[classes, sub_centers,
        dim]`.
        """
        return self._current()[..., : self._options.embedding_size]

    def biases(self) -> np.ndarray:
        """Return this rank's up-to-date biases, as float32 `[classes]` or `[classes, sub_centers]`."""
        if not self._options.bias:
            raise UserError("this classifier has no bias; make it with bias=True")
        return self._current()[..., self._options.embedding_size]

    def top_k(self, features: Value, k: int = 1) -> Prediction:
        """Return `(classes, logits, probabilities)` of the best `k` classes, each of shape `[batch, k]`.

        All ranks' classes are scored, without margin or sampling. Call it on every rank, after
        `plsc.minimize`, in a program that does not train. The features may come from the same Layer that
        trains.
        """
        store = self.store
        program = paddle.static.default_main_program()
        if draft_of(program).is_minimized and store.tables["centers"] in ir.variables(program):
            raise UserError("call top_k in a program of its own, under paddle.static.program_guard")
        if not isinstance(k, int) or not 1 <= k <= self._options.num_classes:
            raise UserError(f"k must be a whole number from 1 to {self._options.num_classes}, not {k!r}")
        self._check_features(features)
        ir.separate(program)
        patches.speed_up(program)
        with paddle.amp.auto_cast(enable=False):
            return predict(store, features.astype("float32").detach(), k)

    def _current(self) -> np.ndarray:
        rows = self.store.current(self.store.classes.start, self.store.classes.stop)["centers"]
        return rows[:, 0] if self._options.sub_centers == 1 else rows

    def _check_features(self, features: Value) -> None:
        size = self._options.embedding_size
        floats = (paddle.float32, paddle.float16, paddle.bfloat16)
        if features.shape[1:] != [size] or features.dtype not in floats:
            raise UserError(
                f"features must be float32 of shape [batch, {size}] (embedding_size), "
                f"not {features.dtype} of shape {features.shape}"
            )


def _check_weights(weights: Value, labels: Value) -> None:
    shapes = labels.shape[:1], [labels.shape[0], 1]
    if not isinstance(weights, paddle.pir.Value) or weights.shape not in shapes:
        raise UserError(f"weights must be one number for each label, of shape {labels.shape[:1]}")
    if not weights.stop_gradient:
        raise UserError("no gradient flows through weights: give weights.detach()")


def _with_keywords(signature: inspect.Signature) -> inspect.Signature:
    """Replace `**settings` by one keyword for each setting, so that `help` and editors show them."""
    *named, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
        for name, field in HeadOptions.model_fields.items()
        if name not in signature.parameters
    ]
    return signature.replace(parameters=[*named, *keywords])


_init: Any = LargeScaleClassifier.__init__
_init.__signature__ = _with_keywords(inspect.signature(_init))
