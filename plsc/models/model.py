"""What `plsc.load` returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from plsc.checkpoint import Checkpoint
from plsc.checkpoint.manifest import SIGNATURE_IMAGES, TeacherRecord
from plsc.convert.record import weights_checksum
from plsc.data import GeneratedIdentities, ImageSource
from plsc.distributed import job
from plsc.errors import UserError
from plsc.evaluation import Embedder, Options, embed_all
from plsc.models.exported import ExportedEmbedder
from plsc.models.given_images import GivenImages, ImageLike, LandmarksLike
from plsc.models.identity import ModelIdentity, probes, sketch_of
from plsc.preprocessing import Preprocessing
from plsc.settings import default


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
    # Not `cached_property`, whose lock another thread may hold at a fork.
    _computed: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    @property
    def embedding_size(self) -> int:
        """The number of dimensions of an embedding."""
        return self.embedder.embedding_size

    def embed(self, images: Iterable[ImageLike], landmarks: LandmarksLike | None = None) -> np.ndarray:
        """Return float32 `[len(images), embedding_size]`, with one embedding of unit length for each image.

        - `images` is a list of paths, encoded images as `bytes`, PIL images, or uint8 RGB arrays of shape
          `[height, width, 3]`. A model that was trained on other arrays takes a list of those.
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

    @property
    def signature(self) -> np.ndarray:
        """Its embeddings of four fixed inputs. Users' files hold these, so the inputs must never change."""
        if "signature" not in self._computed:
            if array := self.preprocessing.array:
                images: ImageSource = GivenImages(array.examples(SIGNATURE_IMAGES), array)
            else:
                images = GeneratedIdentities(SIGNATURE_IMAGES, 1).images
            with job.alone():
                self._computed["signature"] = embed_all(self.embedder, images, self.options())
        return self._computed["signature"]

    @property
    def weights_checksum(self) -> str | None:
        if self.checkpoint:
            return weights_checksum(self.checkpoint)
        if isinstance(self.embedder, ExportedEmbedder) and self.embedder.record:
            return self.embedder.record.weights
        return None

    @property
    def identity(self) -> ModelIdentity:
        """What a file stores to know this model again."""
        if "sketch" not in self._computed:
            self._computed["sketch"] = sketch_of(self.embed(probes(self.preprocessing.array)))
        array = self.preprocessing.array
        probe_range = f"{float(array.low)} to {float(array.high)}" if array else None
        return ModelIdentity(self.signature, self._computed["sketch"], self.weights_checksum, probe_range)

    def is_same(self, recorded: ModelIdentity) -> bool:
        return self.identity.is_same(recorded, takes_arrays=bool(self.preprocessing.array))
