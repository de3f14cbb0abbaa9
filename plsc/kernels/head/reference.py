"""The head and its optimizers in plain float64 NumPy, on one process: what every faster route must equal."""

from dataclasses import dataclass, field

import numpy as np


def mix(key: int, n: int) -> int:
    """The n-th number of the SplitMix64 stream `key`, in Python's own integers."""
    z = (key + (n + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def sampling_stream(seed: int, rank: int) -> int:
    return mix(mix(seed, 1), rank)


def sample(
    labels: np.ndarray, num_classes: int, ratio: float, seed: int, step: int, shards: int
) -> np.ndarray:
    """All shards' classes of one step: each shard's positives, then the start of a keyed permutation."""
    classes = []
    start = 0
    for rank in range(shards):
        count = num_classes // shards
        if rank < num_classes % shards:
            count += 1
        positives = sorted({label - start for label in labels.tolist() if start <= label < start + count})
        chosen = dict.fromkeys(positives)
        key = mix(sampling_stream(seed, rank), step)
        side = int(np.ceil(count**0.5))
        for position in range(side * side):
            if len(chosen) >= int(ratio * count + 1e-9):
                break
            high, low = divmod(position, side)
            for turn in range(8):
                random_bits = mix(key, turn * side + low) >> 32
                offset = (random_bits * side) >> 32  # from 0 to side - 1
                high, low = low, (high + offset) % side
            if high * side + low < count:
                chosen.setdefault(high * side + low)
        classes += [start + row for row in chosen]
        start += count
    return np.array(classes)


def corrections(labels: np.ndarray, classes: np.ndarray, num_classes: int, shards: int) -> np.ndarray:
    """What `sampling_correction` adds to the logit of each of the sampled `classes`."""
    added = np.zeros(len(classes))
    is_positive = np.isin(classes, labels)
    for held in np.array_split(np.arange(num_classes), shards):
        own = np.isin(classes, held)
        negatives = own & ~is_positive
        if negatives.any():
            candidates = len(held) - (own & is_positive).sum()
            added[negatives] = np.log(candidates / negatives.sum())
    return added


def target_cosine(
    cosine: np.ndarray, m1: float, m2: np.ndarray, m3: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The cosine with its margin, and the derivative of that."""
    angle = np.arccos(np.clip(cosine, -1, 1))
    moved = np.maximum(m1 * angle + m2, 0)
    turns = np.floor(moved / np.pi)
    slope = m1 * np.abs(np.sin(moved)) / np.maximum(np.sin(angle), 1e-4)
    return (-1) ** turns * np.cos(moved) - 2 * turns - m3, slope


def _unit(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    norms = np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-6)
    return vectors / norms, norms


def _through_unit(gradient: np.ndarray, unit: np.ndarray, norms: np.ndarray) -> np.ndarray:
    return (gradient - unit * (gradient * unit).sum(-1, keepdims=True)) / norms


@dataclass
class Head:
    m1: float = 1.0
    m2: float = 0.5
    m3: float = 0.0
    scale: float = 64.0
    normalize: bool = True
    threshold: float = 0.0
    adaptive: bool = False  # AdaFace, with m2 as its m
    norm_statistics: np.ndarray = field(default_factory=lambda: np.array([20.0, 100.0]))

    def __call__(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        centers: np.ndarray,
        sample: np.ndarray,
        added: np.ndarray | float = 0.0,
        weights: np.ndarray | None = None,
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The mean loss over the classes `sample`, and its gradients. `centers` is [classes, K, dim].

        `added` goes to the sample's logits, and `weights` weigh the mean.
        """
        shares = np.full(len(labels), 1 / len(labels)) if weights is None else weights / weights.sum()
        images = np.arange(len(labels))
        places = (labels[:, None] == sample).argmax(1)
        x, x_norms = _unit(features) if self.normalize else (features, np.ones(1))
        w, w_norms = _unit(centers[sample]) if self.normalize else (centers[sample], np.ones(1))
        by_sub_center = np.einsum("bd,ckd->bck", x, w, optimize=True)
        cosines = by_sub_center.max(2)

        slopes = (cosines <= self.threshold if self.threshold else np.ones_like(cosines)).astype(float)
        logits = cosines * slopes
        own = cosines[images, places]
        if (self.m1, self.m2) == (1, 0):
            logits[images, places] = own - self.m3
            slopes[images, places] = 1
        else:
            with_margin, slope = target_cosine(own, self.m1, *self._margins(x_norms))
            logits[images, places] = with_margin
            slopes[images, places] = slope
        logits = self.scale * (logits - logits.max(1, keepdims=True)) + added
        log_probabilities = logits - np.log(np.exp(logits).sum(1, keepdims=True))

        by_logits = np.exp(log_probabilities)
        by_logits[images, places] -= 1
        nearest = by_sub_center.argmax(2)[..., None] == np.arange(centers.shape[1])
        by_cosines = (by_logits * slopes * self.scale * shares[:, None])[..., None] * nearest
        by_x = np.einsum("bck,ckd->bd", by_cosines, w, optimize=True)
        by_w = np.einsum("bck,bd->ckd", by_cosines, x, optimize=True)
        if self.normalize:
            by_x = _through_unit(by_x, x, x_norms)
            by_w = _through_unit(by_w, w, w_norms)
        by_centers = np.zeros_like(centers)
        by_centers[sample] = by_w
        return -log_probabilities[images, places] @ shares, by_x, by_centers

    def _margins(self, norms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.adaptive:
            return np.array(self.m2), np.array(self.m3)
        norms = np.clip(norms[:, 0], 0.001, 100)
        of_batch = np.array([norms.mean(), norms.std(ddof=1)])
        self.norm_statistics = 0.99 * self.norm_statistics + 0.01 * of_batch
        mean, deviation = self.norm_statistics
        quality = np.clip(0.333 * (norms - mean) / (deviation + 0.001), -1, 1)
        return -self.m2 * quality, self.m2 * (1 + quality) + self.m3


@dataclass
class Momentum:
    """The update of one parameter."""

    mu: float = 0.9
    l2: float = 0.0
    nesterov: bool = False
    decoupled_decay: float = 0.0
    velocity: np.ndarray | None = None

    def step(
        self, weights: np.ndarray, gradient: np.ndarray, lr: float, rows: np.ndarray | slice = np.s_[:]
    ) -> None:
        if self.velocity is None:
            self.velocity = np.zeros_like(weights)
        weights[rows] *= 1 - lr * self.decoupled_decay
        gradient = gradient[rows] + self.l2 * weights[rows]
        self.velocity[rows] = self.mu * self.velocity[rows] + gradient
        direction = gradient + self.mu * self.velocity[rows] if self.nesterov else self.velocity[rows]
        weights[rows] -= lr * direction


@dataclass
class AdamW:
    decay: float
    epsilon: float
    steps: int = 0
    moments: np.ndarray | None = None
    l2: float = 0.0

    def step(
        self, weights: np.ndarray, gradient: np.ndarray, lr: float, rows: np.ndarray | slice = np.s_[:]
    ) -> None:
        self.steps += 1
        if self.moments is None:
            self.moments = np.zeros((2, *weights.shape))
        first, second = self.moments
        gradient = gradient + self.l2 * weights
        first[rows] = 0.9 * first[rows] + 0.1 * gradient[rows]
        second[rows] = 0.999 * second[rows] + 0.001 * gradient[rows] ** 2
        spread = np.sqrt(second[rows] / (1 - 0.999**self.steps)) + self.epsilon
        weights[rows] *= 1 - lr * self.decay
        weights[rows] -= lr * first[rows] / (1 - 0.9**self.steps) / spread


@dataclass
class Adagrad:
    epsilon: float
    start: float = 0.0
    decoupled_decay: float = 0.0
    squares: np.ndarray | None = None

    def step(
        self, weights: np.ndarray, gradient: np.ndarray, lr: float, rows: np.ndarray | slice = np.s_[:]
    ) -> None:
        if self.squares is None:
            self.squares = np.full_like(weights, self.start)
        self.squares[rows] += gradient[rows] ** 2
        weights[rows] *= 1 - lr * self.decoupled_decay
        weights[rows] -= lr * gradient[rows] / (np.sqrt(self.squares[rows]) + self.epsilon)
