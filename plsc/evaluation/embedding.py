"""From images to embeddings, each rank taking one contiguous share."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from plsc.checkpoint.agreement import on_every_rank
from plsc.data import ImageSource
from plsc.data.images.alignment import warn_of_whole_photos
from plsc.data.images.sources import SelectedImages
from plsc.distributed import job
from plsc.errors import UserError
from plsc.evaluation.protocol import Embedder, Options
from plsc.preprocessing import Resizing
from plsc.progress import progress

_ROWS_AT_ONCE = 8192  # An exchange holds several copies of what it moves.


@dataclass(frozen=True)
class Embedded:
    indices: np.ndarray
    raw: np.ndarray
    """Not normalised; with `mirror`, the sum for the image and its mirror."""
    norms: np.ndarray
    """With `mirror`, the mean for the two."""


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Rows of length 1, in the same type. A zero row stays zero."""
    lengths = _lengths(rows)[:, None]
    return np.divide(rows, lengths, out=np.zeros_like(rows), where=lengths != 0, casting="same_kind")


def embed_share(
    embedder: Embedder, images: ImageSource, options: Options, consume: Callable[[Embedded], None]
) -> None:
    """Pass this rank's batches to `consume`, in order. A broken image on one rank is raised on all."""
    images = options.seen(images, embedder)
    if options.progress:
        warn_of_whole_photos(images, embedder.image_size)
    share = np.array_split(np.arange(len(images)), job.world_size())[job.rank()]
    batches = [share[at : at + options.batch_size] for at in range(0, len(share), options.batch_size)]

    def load(indices: np.ndarray) -> np.ndarray:
        return _load(embedder, images, indices, options)

    def work() -> None:
        with (
            ThreadPoolExecutor(1) as decoder,
            progress(None, "Embedding", "images", len(share), options.progress) as bar,
        ):
            ahead: list[Future[np.ndarray]] = []  # A single batch starts no thread.
            for number, indices in enumerate(batches, 1):
                pixels = ahead.pop().result() if ahead else load(indices)
                if number < len(batches):
                    ahead.append(decoder.submit(load, batches[number]))
                consume(_embed(embedder, images, indices, pixels, options.mirror))
                bar.update(len(indices))

    on_every_rank(work, "read the images")


def embed_with_norms(
    embedder: Embedder, images: ImageSource, options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """On every rank, the unit embeddings of all the images and their norms before normalising."""
    rows = [np.empty((0, embedder.embedding_size), np.float32)]
    norms = [np.empty(0)]

    def keep(batch: Embedded) -> None:
        rows.append(unit_rows(batch.raw))
        norms.append(batch.norms)

    embed_share(embedder, images, options, keep)
    return gather_rows(rows), gather_rows(norms)


def embed_all(embedder: Embedder, images: ImageSource, options: Options) -> np.ndarray:
    """On every rank, the unit embeddings of all the images."""
    if job.world_size() == 1 and 0 < len(images) <= options.batch_size and not options.progress:
        # Sharing, reading ahead and gathering would take as long as a small network takes for one image.
        seen = options.seen(images, embedder)
        indices = np.arange(len(images))
        pixels = _load(embedder, seen, indices, options)
        return unit_rows(_embed(embedder, seen, indices, pixels, options.mirror).raw)
    return embed_with_norms(embedder, images, options)[0]


def embed_as_gallery(images: ImageSource, options: Options, otherwise: np.ndarray) -> np.ndarray:
    """Embed the images with the gallery's model. If there is no such model, return `otherwise`."""
    if not options.gallery_model:
        return otherwise
    embedder, own = options.gallery_model
    return embed_all(embedder, images, own)


def gather_rows(batches: list[np.ndarray]) -> np.ndarray:
    """Every rank's batches as one array, in the order of the images. Empties the list, to free it early."""
    share = np.concatenate(batches)
    batches.clear()
    if job.world_size() == 1:
        return share
    counts = np.concatenate(job.all_gather_array(np.array([len(share)])))
    whole = np.empty((counts.sum(), *share.shape[1:]), share.dtype)
    for at in range(0, counts.max(), _ROWS_AT_ONCE):
        pieces = job.all_gather_array(share[at : at + _ROWS_AT_ONCE])
        for start, piece in zip(np.cumsum(counts) - counts + at, pieces, strict=True):
            whole[start : start + len(piece)] = piece
    return whole


def _load(embedder: Embedder, images: ImageSource, indices: np.ndarray, options: Options) -> np.ndarray:
    return images.as_input(images.load(indices, embedder.image_size, options.resizing))


def _embed(
    embedder: Embedder, images: ImageSource, indices: np.ndarray, pixels: np.ndarray, mirror: bool
) -> Embedded:
    raw = embedder(pixels).astype(np.float32)
    norms = _lengths(raw)
    if mirror:
        mirrored = embedder(np.ascontiguousarray(pixels[..., ::-1])).astype(np.float32)
        raw += mirrored
        norms = (norms + _lengths(mirrored)) / 2
    is_finite = np.isfinite(norms)
    if not is_finite.all():
        image = images.describe(int(indices[is_finite.argmin()]))
        raise UserError(f"the model's embedding of {image} is not finite")
    return Embedded(indices, raw, norms)


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


class ForgivingImages(SelectedImages):
    """Broken images are noted and replaced by black ones, for work that lists them instead of stopping."""

    def __init__(self, images: ImageSource, indices: np.ndarray | None = None) -> None:
        super().__init__(images, np.arange(len(images)) if indices is None else indices)
        self._problems: list[tuple[int, str]] = []

    def fill(self, indices: np.ndarray, out: np.ndarray, resizing: Resizing = Resizing()) -> dict[int, str]:
        chosen = self._indices[indices].astype(np.int64)
        for row, message in self._source.fill(chosen, out, resizing).items():
            index = int(indices[row])
            self._problems.append((index, message.removeprefix(f"{self.describe(index)}: ")))
            out[row] = 0
        return {}

    def problems(self) -> dict[int, str]:
        """The problems that all ranks have met, by image."""
        return {index: why for found in job.all_gather_json(self._problems) for index, why in found}
