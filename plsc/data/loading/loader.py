"""One rank's stream of training batches."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from plsc.data.dataset import Dataset, StoredDataset
from plsc.data.images.augmentation import Augmentation
from plsc.data.loading.batches import BatchMaker, BrokenTally, Transform
from plsc.data.loading.order import Order, Visits
from plsc.data.loading.workers import InProcess, WorkerPool
from plsc.errors import UserError
from plsc.preprocessing import Resizing
from plsc.settings import default
from plsc.settings.values import Size, sides

# A set is decoded only once if a copy for each of a rank's workers fits in this.
DECODED_CACHE_BYTES = 512 << 20


@dataclass(frozen=True, eq=False)
class Batch:
    images: np.ndarray  # float32 [batch, 3, height, width] or, if raw, uint8 with the channels last
    labels: np.ndarray  # int64 [batch]
    indices: np.ndarray  # int64 [batch], the images' places in the data set
    epoch: int
    next_position: int  # `Loader.batches(epoch, next_position)` goes on after this batch.
    targets: np.ndarray | None = None  # a teacher's embeddings, which the trainer may add


class Loader:
    """Each epoch is one shuffle of the whole set, from which every step takes a run of images.

    The ranks split that run between them. A position counts images, so it keeps its meaning under another
    batch size or number of ranks, and the global batch is the same however many ranks share it.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        seed: int = default("seed"),
        image_size: Size = default("image_size"),
        augmentation: Augmentation | None = None,
        num_workers: int = 0,
        max_broken_share: float = default("max_broken_share"),
        order: Order | None = None,
        resizing: Resizing = Resizing(),
        transform: Transform | None = None,
    ) -> None:
        if min(batch_size, *sides(image_size)) < 1 or num_workers < 0:
            raise UserError("batch_size and image_size must be 1 or more, and num_workers 0 or more")
        self._global_batch = batch_size * world_size
        self.batches_per_epoch = len(dataset) // self._global_batch
        if not self.batches_per_epoch:
            raise UserError(
                f"batch_size {batch_size} on {world_size} rank(s) takes {self._global_batch} images a step, "
                f"but the data has only {len(dataset)}"
            )
        self._dataset = dataset
        self._rank_offset = rank * batch_size
        self._broken = BrokenTally(len(dataset), max_broken_share)
        self._pending: deque[tuple[int, int]] = deque()
        out = dataset.images.blank(batch_size, image_size)
        cache_bytes = len(dataset) * (out[0].nbytes + 256) * max(num_workers, 1)
        is_kept = isinstance(dataset, StoredDataset) and not dataset.images.may_change
        keep_decoded = is_kept and cache_bytes <= DECODED_CACHE_BYTES
        self._order = order or Visits()
        maker = BatchMaker(
            dataset.images,
            seed,
            augmentation or Augmentation(),
            keep_decoded,
            self._order,
            resizing,
            transform,
        )
        self._pool = WorkerPool(maker, out, num_workers) if num_workers else InProcess(maker, out)

    def batches(self, epoch: int = 0, position: int = 0, raw: bool = False) -> Iterator[Batch]:
        """Batches without end, from `position` images into `epoch`. Starting again ends earlier iterators.

        `raw` gives the pixels themselves, which are valid until the next batch is taken.
        """
        self._pool.discard()
        position = self._order.aligned(position)
        pending: deque[tuple[int, int]] = deque()
        self._pending = pending
        while self._pending is pending:
            while len(pending) < self._pool.capacity:
                if position + self._global_batch > len(self._dataset):
                    epoch += 1
                    position = 0
                self._pool.submit(epoch, position + self._rank_offset)
                position += self._global_batch
                pending.append((epoch, position))
            pixels, (indices, broken) = self._pool.take()
            self._broken.add(len(indices), broken)
            images = pixels if raw else self._dataset.images.as_input(pixels)
            yield Batch(images, self._dataset.labels_of(indices), indices, *pending.popleft())

    def kill_workers(self) -> None:
        self._pool.kill()

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()
