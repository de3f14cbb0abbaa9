"""Another trainer's model, with the parts of a checkpoint's interface that loading it needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from plsc.backbones import Architecture
from plsc.checkpoint.files import Tensors
from plsc.checkpoint.manifest import Description, StandardInput
from plsc.convert.parts import Parts, fill
from plsc.data import ClassNames
from plsc.errors import UserError
from plsc.preprocessing import Preprocessing

# Runs the converted weights beside the original, on these images or else on generated ones.
Check = Callable[["Foreign", Tensors, np.ndarray | None], None]


@dataclass(frozen=True)
class RankCenters:
    """One rank's file of centres. The files are read one at a time, since they may not all fit in memory."""

    shape: tuple[int, ...]  # classes, embedding size
    read: Callable[[], np.ndarray]


@dataclass
class Foreign:
    path: Path
    family: str  # the project that trained it
    architecture: Architecture
    tensors: Tensors  # under that project's names
    parts: Parts | None = None  # None if the tensors already have our keys
    ranks: Sequence[RankCenters] = ()
    rescale: Callable[[Tensors], Tensors] = dict  # It scales the weights and keeps the model's output.
    check: Check | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    # Such models are mostly of faces, which the protocols mirror.
    input: StandardInput = field(default_factory=lambda: StandardInput(mirror=True))

    def __post_init__(self) -> None:
        for number, rank in enumerate(self.ranks):
            if rank.shape[1:] != (self.architecture.embedding_size,):
                raise UserError(
                    f"{self.path}: the centres of rank {number} have shape {list(rank.shape)}, but the "
                    f"embeddings have {self.architecture.embedding_size} dimensions"
                )
        self._bounds = [0, *accumulate(rank.shape[0] for rank in self.ranks)]
        self.num_classes = self._bounds[-1]
        self._held: tuple[int, np.ndarray] | None = None

    @property
    def preprocessing(self) -> Preprocessing:
        return self.input.into(self.architecture)

    def take(self, preprocessing: Preprocessing) -> None:
        self.architecture = self.architecture.taking(preprocessing)
        self.input = StandardInput.of(preprocessing)

    def backbone_weights(self, images: np.ndarray | None = None) -> Tensors:
        """The converted weights, under our keys. `check` runs on `images`."""
        try:
            weights = fill(self.architecture, self.parts, self.tensors) if self.parts else self.tensors
        except UserError as error:
            raise UserError(
                f"{self.path}, read from {self.family} as {self.architecture.backbone}: {error}"
            ) from None
        weights = self.rescale(weights)
        if self.check:
            self.check(self, weights, images)
        return weights

    def class_names(self) -> ClassNames:
        return ClassNames.of(self.path.name, range(self.num_classes))

    def stretches(self) -> Iterator[range]:
        """The classes of each file."""
        return (range(*bounds) for bounds in pairwise(self._bounds))

    def centers(self, start: int, stop: int) -> np.ndarray:
        """float32 [classes, 1, embedding size]"""
        pieces = []
        for number, held in enumerate(self.stretches()):
            if held.start < stop and start < held.stop:
                if self._held is None or self._held[0] != number:
                    self._held = number, self.ranks[number].read()
                pieces.append(self._held[1][max(start - held.start, 0) : stop - held.start])
        return np.concatenate(pieces, dtype=np.float32)[:, None]

    def save(self, output: Path) -> Path:
        """Save the model as a checkpoint of step 0."""
        from plsc.checkpoint.saving import save_checkpoint

        description = Description(
            architecture=self.architecture,
            preprocessing=self.input,
            num_classes=self.num_classes,
        )
        if not self.ranks:
            return save_checkpoint(output, description, self.backbone_weights())
        return save_checkpoint(
            output, description, self.backbone_weights(), class_names=self.class_names(), store=_Rows(self)
        )


class _Rows:
    """The centres as `save_checkpoint` reads them."""

    def __init__(self, model: Foreign) -> None:
        self._model = model
        self.classes = range(model.num_classes)
        self.layout = {"tables": ["centers"], "dtype": "float32", "ring": 0}

    def specs(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        return {"centers": ((1, self._model.architecture.embedding_size), np.dtype(np.float32))}

    def read(self, start: int, stop: int) -> Tensors:
        return {"centers": self._model.centers(start, stop)}

    def shared(self) -> Tensors:
        return {}


def in_rank_order(files: dict[int, Path]) -> list[Path]:
    absent = set(range(len(files))) - files.keys()
    if absent:
        missing = min(absent)
        raise UserError(
            f"{files[max(files)]} holds centres, but the file of rank {missing} is not beside it; "
            "put it back, or move the others away to take the backbone alone"
        )
    return [files[rank] for rank in range(len(files))]
