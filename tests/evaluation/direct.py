"""The protocols written out step by step in float64, and a model that needs no Paddle."""

import numpy as np
from PIL import Image


class Projection:
    """A fixed random linear map of the pixels."""

    def __init__(self, image_size=8, embedding_size=16):
        self.image_size = image_size
        self.embedding_size = embedding_size
        self.matrix = np.random.default_rng(0).normal(size=(3 * image_size**2, embedding_size))

    def __call__(self, images):
        return (images.reshape(len(images), -1) @ self.matrix).astype("float32")

    def of_pixels(self, pixels):
        return ((pixels.transpose(2, 0, 1) - 127.5) / 127.5).ravel() @ self.matrix


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return pixels


def noisy_views(people, views, size, noise=90, seed=0):
    """uint8 [people, views, size, size, 3]: one pattern a person, under enough noise to cause mistakes."""
    random = np.random.default_rng(seed)
    patterns = random.normal(128, 50, (people, 1, size, size, 3))
    return (patterns + random.normal(0, noise, (people, views, size, size, 3))).clip(0, 255).astype("uint8")


def write_pair_list(folder, name, pixels):
    """For each person one pair with itself and one with the next; returns the pairs' pixels and answers."""
    for person, views in enumerate(pixels):
        for view, image in enumerate(views):
            save_image(folder / f"p{person}" / f"{view}.png", image)
    rows = [(a, (a + step) % len(pixels)) for a in range(len(pixels)) for step in (0, 1)]
    (folder / f"{name}.txt").write_text("".join(f"p{a}/0.png p{b}/1.png {int(a == b)}\n" for a, b in rows))
    return [(pixels[a, 0], pixels[b, 1]) for a, b in rows], np.array([a == b for a, b in rows])


def fold_accuracies(distances, same, folds=10):
    thresholds = np.arange(0, 4, 0.01)
    accuracies = []
    start = 0
    for fold in range(folds):
        length = len(same) // folds + (fold < len(same) % folds)
        tested = np.zeros(len(same), bool)
        tested[start : start + length] = True
        start += length
        trained = [np.mean((distances[~tested] < t) == same[~tested]) for t in thresholds]
        accuracies.append(np.mean((distances[tested] < thresholds[np.argmax(trained)]) == same[tested]))
    return np.array(accuracies)


def tar_at(scores, same, far):
    points = [(np.mean(scores[~same] >= t), np.mean(scores[same] >= t)) for t in [*np.unique(scores), np.inf]]
    return min(points, key=lambda point: (abs(point[0] - far), -point[1]))[1]
