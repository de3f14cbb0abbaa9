"""Scoring, searching and editing galleries, from Python."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import plsc
from benchmarks import inputs
from benchmarks.baseline import scripts
from benchmarks.harness import Case, floor, ours, peer
from plsc.evaluation.all_pairs import score_all_pairs
from plsc.evaluation.ijb import pair_scores
from plsc.evaluation.roc import Roc
from plsc.search.near_pairs import near_pairs
from plsc.timing.clock import median_seconds, seconds_of

TOP_K = 5
IJB_TEMPLATES = 23_124


def _model() -> Path:
    return inputs.onnx_file("SmallNet", 32)


def evaluating(count: int) -> float:
    model = plsc.load(_model())
    folder = inputs.photos(count)
    return seconds_of(lambda: plsc.evaluate(model, folder))


def embedding_and_products(count: int) -> float:
    model = _model()
    folder = inputs.photos(count)
    scripts.open_session(model)  # It imports onnxruntime.
    return seconds_of(lambda: scripts.compare(model, folder))


def all_pairs(count: int) -> float:
    rows = inputs.embeddings(count)
    class_ends = np.arange(inputs.IMAGES_PER_CLASS, count + 1, inputs.IMAGES_PER_CLASS)
    return seconds_of(lambda: score_all_pairs(rows, class_ends))


def duplicates(count: int) -> float:
    rows = inputs.embeddings(count)
    return seconds_of(lambda: near_pairs(rows, 0.5))


def products(count: int) -> float:
    rows = inputs.embeddings(count)
    return seconds_of(lambda: scripts.multiply_all(rows))


def _templates_and_pairs(count: int) -> tuple[np.ndarray, np.ndarray]:
    templates = inputs.embeddings(IJB_TEMPLATES // inputs.IMAGES_PER_CLASS * inputs.IMAGES_PER_CLASS)
    return templates, np.random.default_rng(0).integers(len(templates), size=(count, 2))


def listed_pairs(count: int) -> float:
    templates, pairs = _templates_and_pairs(count)
    classes = pairs // inputs.IMAGES_PER_CLASS
    same = classes[:, 0] == classes[:, 1]
    return seconds_of(lambda: Roc(pair_scores(templates, pairs), same).summary((1e-5, 1e-4)))


def listed_cosines(count: int) -> float:
    templates, pairs = _templates_and_pairs(count)

    def work() -> None:
        parts = np.array_split(pairs, count // 256)
        np.sort(np.concatenate([np.vecdot(templates[part[:, 0]], templates[part[:, 1]]) for part in parts]))

    return seconds_of(work)


def searching(count: int, queries: int) -> float:
    gallery = plsc.Gallery.load(inputs.gallery_file(count), plsc.load(_model()))
    rows = inputs.embeddings(1000, 128)[:queries]
    return median_seconds(lambda: gallery.search_embeddings(rows, TOP_K), 1)


def searching_in_faiss(count: int, queries: int) -> float:
    import faiss

    index = faiss.IndexFlatIP(128)
    index.add(np.load(inputs.gallery_file(count))["embeddings"])
    rows = inputs.embeddings(1000, 128)[:queries]
    return median_seconds(lambda: index.search(rows, TOP_K), 1)


def saving(count: int) -> float:
    file = shutil.copy(inputs.gallery_file(count), ".")
    gallery = plsc.Gallery.load(file, plsc.load(_model()))
    row = inputs.embeddings(10, 128)[:1]

    def add_and_save() -> None:
        gallery.add_embeddings("ann", row)
        gallery.save(file)

    return median_seconds(add_and_save, 0.5)


def writing(count: int) -> float:
    arrays = dict(np.load(inputs.gallery_file(count)))

    def write() -> None:
        with open("arrays.npz", "wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())

    return median_seconds(write, 0.5)


def cases() -> Iterator[Case]:
    for count in (100, 3000):
        least = floor("Embedding and the products", embedding_and_products, count)
        yield Case(f"`plsc.evaluate`, {count:,} photos", [ours(evaluating, count), least])
    for name, work in (("Scoring all pairs", all_pairs), ("Finding duplicates", duplicates)):
        for count in (1000, 20_000):
            least = floor("The products", products, count)
            yield Case(f"{name} of {count:,} embeddings", [ours(work, count), least])
    for count in (100_000, 4_000_000):
        least = floor("Cosines and a sort in NumPy", listed_cosines, count)
        yield Case(f"Scoring {count:,} pairs of IJB-C's templates", [ours(listed_pairs, count), least])
    for count, queries in ((1000, 1), (500_000, 1), (500_000, 500)):
        other = peer("faiss, exact", searching_in_faiss, count, queries)
        yield Case(
            f"`search_embeddings`, {queries} in {count:,} rows", [ours(searching, count, queries), other]
        )
    for count in (1000, 500_000):
        least = floor("`np.savez` and a sync", writing, count)
        yield Case(f"Adding a row to a gallery of {count:,} and saving it", [ours(saving, count), least])
