"""What `plsc.load` returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from plsc.checkpoint import Checkpoint
from plsc.checkpoint.manifest import SIGNATURE_IMAGES, TeacherRecord
from plsc.data import GeneratedIdentities
from plsc.distributed import job
from plsc.errors import UserError
from plsc.evaluation import Embedder, Options, embed_all
from plsc.models.given_images import GivenImages, ImageLike, LandmarksLike
from plsc.preprocessing import Preprocessing
from plsc.settings import default

# Between the unit embeddings of one model on two runtimes. It allows for a GPU's TF32 arithmetic.
_SAME_MODEL_DISTANCE = 0.01


@dataclass(frozen=True, eq=False)
class Model:
    """A trained model, as `plsc.load` returns it. Its attribute `preprocessing` describes its input."""

    embedder: Embedder
    preprocessing: Preprocessing
    source: Path
    checkpoint: Checkpoint | None = None
    backbone: str | None = None  # None for a model from elsewhere, which does not record its input either.
    batch_size: int = default("batch_size")
    teacher: TeacherRecord | None = None

    @property
    def embedding_size(self) -> int:
        """The number of dimensions of an embedding."""
        return self.embedder.embedding_size

    def embed(self, images: Iterable[ImageLike], landmarks: LandmarksLike | None = None) -> np.ndarray:
        """Return float32 `[len(images), embedding_size]`, with one embedding of unit length for each image.

        - `images` is a list of paths, PIL images, or uint8 RGB arrays of shape `[height, width, 3]`. A model
          that was trained on other arrays takes a list of those.
        - `landmarks` has five (x, y) points for each image. If it is given, the faces are aligned first.
        """
        faces = GivenImages(images, self.preprocessing.array).aligned(landmarks, self.embedder.image_size)
        with job.alone():
            return embed_all(self.embedder, faces, self.options())

    def options(self, gallery_model: "Model | None" = None, **more: Any) -> Options:
        own = self.preprocessing
        if gallery_model:
            if gallery_model.embedding_size != self.embedding_size:
                raise UserError(
                    f"the embeddings of {self.source} have {self.embedding_size} dimensions and those of "
                    f"{gallery_model.source} have {gallery_model.embedding_size}, so they cannot be compared"
                )
            more = {**more, "gallery_model": (gallery_model.embedder, gallery_model.options(**more))}
        return Options(own.mirror, self.batch_size, resizing=own.resizing, array=own.array, **more)

    @cached_property
    def signature(self) -> np.ndarray:
        """Its embeddings of some fixed pictures, which identify the model in any format and under any name.

        Users' files hold these, so the pictures must never change.
        """
        if array := self.preprocessing.array:
            return self.embed(array.examples(SIGNATURE_IMAGES))
        with job.alone():
            return embed_all(self.embedder, GeneratedIdentities(SIGNATURE_IMAGES, 1).images, self.options())


def are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether one model can have made both arrays of unit embeddings, of the same images."""
    return first.shape == second.shape and np.linalg.norm(first - second, axis=1).max() < _SAME_MODEL_DISTANCE
