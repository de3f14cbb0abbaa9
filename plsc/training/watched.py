"""Embedding under the watchdog."""

from collections.abc import Callable

import numpy as np

from plsc.evaluation import Embedder


class WatchedEmbedder:
    """Tells the watchdog of each batch, since a whole set may take longer than a stall is allowed to."""

    def __init__(self, embed: Embedder, heartbeat: Callable[[], None]) -> None:
        self._embed, self._heartbeat = embed, heartbeat
        self.image_size, self.embedding_size = embed.image_size, embed.embedding_size

    def __call__(self, images: np.ndarray) -> np.ndarray:
        self._heartbeat()
        return self._embed(images)
