"""The head as users see it."""

import numpy as np
import paddle

from passes.ir import Value
from plsc.distributed import job
from plsc.errors import UserError
from plsc.head.graph import HeadGraph, heads_of
from plsc.head.options import MARGINS, HeadOptions, check_choice
from plsc.head.store import CenterStore


class LargeScaleClassifier:
    """A margin softmax whose classes are sharded over the ranks and sampled in each step.

    Call it once on this rank's features and labels, and give the loss to `plsc.minimize`. The margins and
    the scale default to those of `loss`. docs/head.md describes every argument.
    """

    def __init__(
        self,
        num_classes: int,
        embedding_size: int = 512,
        sample_ratio: float = 0.1,
        loss: str = "ArcFace",
        *,
        margin1: float | None = None,
        margin2: float | None = None,
        margin3: float | None = None,
        scale: float | None = None,
        sub_centers: int = 1,
        interclass_filtering_threshold: float = 0.0,
        model_parallel: bool = True,
        center_update: str = "lazy",
        kernels: str = "auto",
        center_dtype: str = "float32",
        center_momentum: float | None = None,
        center_lr_scale: float = 1.0,
        seed: int = 0,
    ) -> None:
        check_choice("loss", loss)
        m1, m2, m3, s = MARGINS[loss]
        self._options = HeadOptions(
            num_classes=num_classes,
            embedding_size=embedding_size,
            sample_ratio=sample_ratio,
            loss=loss,
            margin1=m1 if margin1 is None else margin1,
            margin2=m2 if margin2 is None else margin2,
            margin3=m3 if margin3 is None else margin3,
            scale=s if scale is None else scale,
            sub_centers=sub_centers,
            interclass_filtering_threshold=interclass_filtering_threshold,
            model_parallel=model_parallel,
            center_update=center_update,
            kernels=kernels,
            center_dtype=center_dtype,
            center_momentum=center_momentum,
            center_lr_scale=center_lr_scale,
            seed=int(seed),
        )
        self._graph: HeadGraph | None = None
        self._store: CenterStore | None = None

    def __call__(self, features: Value, labels: Value) -> Value:
        """The mean loss of the global batch, the same on every rank."""
        job.require_joined()
        options = self._options
        if self._graph is not None:
            raise UserError(
                "a classifier is called once: concatenate the batches, or make another classifier"
            )
        floats = (paddle.float32, paddle.float16, paddle.bfloat16)
        if features.shape[1:] != [options.embedding_size] or features.dtype not in floats:
            raise UserError(
                f"features must be float32 of shape [batch, {options.embedding_size}] (embedding_size), "
                f"not {features.dtype} of shape {features.shape}"
            )
        batches = {features.shape[0], *labels.shape[:1]} - {-1}
        if len(batches) > 1:
            raise UserError(f"there are {features.shape[0]} features for {labels.shape[0]} labels")
        options.check_shards(job.world_size() if options.model_parallel else 1)
        with paddle.amp.auto_cast(enable=False):
            self._graph = HeadGraph(options, features, labels)
        heads_of(paddle.static.default_main_program()).append(self)
        return self._graph.loss

    @property
    def store(self) -> CenterStore:
        """The centres and their optimizer state as the current scope holds them."""
        if self._store is None:
            raise UserError("the centres are laid out by plsc.minimize: call it first")
        return self._store

    def centers(self) -> np.ndarray:
        """This rank's centres, up to date: float32 [classes, dim], or [classes, sub_centers, dim]."""
        centers = self.store.current(self.store.classes.start, self.store.classes.stop)["centers"]
        return centers[:, 0] if self._options.sub_centers == 1 else centers
