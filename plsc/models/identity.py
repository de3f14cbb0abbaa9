"""Whether two models are one, in any format and under any name."""

from dataclasses import dataclass

import numpy as np

from plsc.checkpoint.manifest import TeacherRecord
from plsc.preprocessing import ArrayKind

# Between the unit embeddings of one model on two runtimes. It allows for a GPU's TF32 arithmetic.
_RUNTIME_DISTANCE = 0.01
# Between those of one network whose weights are stored in two ways, such as with a scale folded in.
_ROUNDING_DISTANCE = 3e-4
_SKETCH_SIZE = 16
_ARRAY_PROBES = 256


@dataclass(frozen=True, eq=False)
class ModelIdentity:
    """What a file records of a model. Files of earlier releases have only the signature."""

    signature: np.ndarray  # its embeddings of four fixed inputs
    sketch: np.ndarray | None = None  # `sketch_of` its embeddings of the `probes`
    weights: str | None = None  # the checksum of a checkpoint's weights, which its exports record too
    probe_range: str | None = None  # for a model of arrays, the limits of its training data

    @classmethod
    def of_teacher(cls, record: TeacherRecord, mirror: bool) -> "ModelIdentity":
        return cls(record.signature(mirror), weights=record.weights)

    def is_same(self, other: "ModelIdentity", takes_arrays: bool) -> bool:
        """No probes reach every row of a table of tokens, so a model of arrays is known by its weights."""
        if self.probe_range and other.probe_range and self.probe_range != other.probe_range:
            # A tuning run starts with the same weights on other data. Their probes are not the same inputs.
            return self.weights is not None and self.weights == other.weights
        if not are_alike(self.signature, other.signature):
            return False
        has_other_weights = bool(self.weights and other.weights and self.weights != other.weights)
        if has_other_weights and takes_arrays:
            return False
        if self.sketch is None or other.sketch is None:
            return not has_other_weights
        # A projection can lengthen a difference.
        distance = _ROUNDING_DISTANCE if has_other_weights else 2 * _RUNTIME_DISTANCE
        return are_alike(self.sketch, other.sketch, distance)


def are_alike(first: np.ndarray, second: np.ndarray, distance: float = _RUNTIME_DISTANCE) -> bool:
    """Whether one model can have made both arrays of unit embeddings, of the same images."""
    if first.shape != second.shape:
        return False
    return bool(np.linalg.norm(first - second, axis=1).max(initial=0) < distance)


def probes(array: ArrayKind | None) -> list[np.ndarray]:
    """Inputs from all over a model's range. Users' files depend on them, so they must never change."""
    if array:
        most = max(4, 2**22 // int(np.prod(array.shape)))
        return list(array.examples(min(_ARRAY_PROBES, most)))
    random = np.random.RandomState(0)
    pictures = []
    for low, high in ((0, 256), (0, 64), (192, 256), (64, 192)):
        for cells in (4, 16, 64):
            colours = random.randint(low, high, (cells, cells, 3)).astype(np.uint8)
            pictures.append(colours.repeat(128 // cells, 0).repeat(128 // cells, 1))
    return pictures


def sketch_of(embeddings: np.ndarray) -> np.ndarray:
    """A few numbers for each row, between which distances are about those between the rows."""
    directions = np.random.RandomState(0).standard_normal((embeddings.shape[1], _SKETCH_SIZE))
    return (embeddings @ directions / np.sqrt(_SKETCH_SIZE)).astype(np.float32)
