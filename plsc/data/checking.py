"""The one check of a validation set: no image is its own match, or has been trained on."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from plsc.data.dataset import StoredDataset
from plsc.data.hints import Ambiguous
from plsc.data.images.decoding import BrokenImage
from plsc.data.images.sources import ImageSource
from plsc.data.left_out import report_left_out
from plsc.data.pairs import PairSet
from plsc.data.validation_sets import Search, ValidationSet
from plsc.errors import UserError

_MOST_DECODED = 20_000
_MOST_COMPARED_PATHS = 2_000_000


class TrainingImages:
    """Finds images that are trained on. Generated images and arrays have no `dataset`, so none is found."""

    def __init__(self, dataset: StoredDataset | None) -> None:
        self._dataset = dataset

    @cached_property
    def _sample(self) -> tuple[dict[bytes, int], float]:
        """The index of each sampled image by its digest, and the share of the set that was sampled."""
        assert self._dataset
        sample = [(_digest(encoded), index) for index, encoded in self._dataset.sample()]
        return dict(sample), max(len(sample), 1) / len(self._dataset)

    def among(self, images: ImageSource) -> tuple[dict[int, int], float]:
        """The training image that each of these is, if any, and an estimate of their share in all."""
        if not self._dataset:
            return {}, 0
        sample, share = self._sample
        found = {at: sample[digest] for at, digest in _digests(images) if digest in sample}
        estimate = len(found) / share
        own = self._dataset.images
        if share < 1 and images.are_files and own.are_files and len(own) <= _MOST_COMPARED_PATHS:
            places = {os.path.normpath(images.path(at)): at for at in range(len(images))}
            paths = (os.path.normpath(own.path(index)) for index in range(len(own)))
            found |= {places[path]: index for index, path in enumerate(paths) if path in places}
        return found, max(estimate, len(found)) / len(images)

    def describe(self, index: int) -> str:
        assert self._dataset
        return self._dataset.describe(index)


def checked(found: ValidationSet, name: str, training: TrainingImages | None = None) -> ValidationSet:
    """Check a validation set. With `training`, also refuse now what would fail at the first validation."""
    if isinstance(found, StoredDataset) and not found.layout:
        found = without_repeats(found, name)
    if not training:
        return found
    if isinstance(found, PairSet):
        _refuse_broken(found.images)
        _untrained(found.images, name, training, may_leave_out=False)
        return found
    scored = found.probe if isinstance(found, Search) else found
    _refuse_broken(scored.images)
    scored = scored.part(_untrained(scored.images, name, training, may_leave_out=True))
    if not isinstance(found, Search):
        return scored
    # A gallery may be of training images: searching them is a usual test.
    _refuse_broken(found.gallery.images)
    if scored.cameras is None and len(found.gallery) <= _MOST_DECODED:
        enrolled = {digest for _, digest in _digests(found.gallery.images)}
        if 2 * sum(digest in enrolled for _, digest in _digests(scored.images)) > len(scored):
            raise UserError(
                f"val_targets: most probes of {name} are also in its gallery. To rank each image against all "
                "the others, give one set"
            )
    return replace(found, probe=scored)


def without_repeats(dataset: StoredDataset, name: str) -> StoredDataset:
    """A copy of an image would be its best match, whether or not it is in the same class."""
    repeats = list(_repeats(dataset.images))
    if not repeats:
        return dataset
    copies = f"{len(repeats):,} repeat(s) of an image, such as {dataset.describe(repeats[0])}"
    rest = dataset.part(np.delete(np.arange(len(dataset)), repeats))
    if len(rest) == len(rest.class_ends):
        raise Ambiguous(f"{name} has {copies}. They would find themselves; list each image once")
    report_left_out(name, [copies])
    return rest


def _repeats(images: ImageSource) -> dict[int, int]:
    """The first image with the same content, for each later one."""
    first: dict[bytes, int] = {}
    repeats = {}
    for at, digest in _digests(images):
        original = first.setdefault(digest, at)
        if original != at:
            repeats[at] = original
    return repeats


def checked_held_out(dataset: StoredDataset, training: TrainingImages) -> StoredDataset:
    """The held-out set without broken images, and without classes that are trained on under another name."""
    name = "held_out"
    broken = dict(_broken(dataset.images, range(len(dataset))))
    copies, _ = training.among(dataset.images)
    labels = dataset.labels
    is_kept = ~np.isin(labels, labels[list(copies)])
    notes = list(dataset.left_out)
    if copies:
        at, index = next(iter(copies.items()))
        notes.append(
            f"{len(set(labels[~is_kept])):,} class(es) with images that are trained on, such as "
            f"{dataset.describe(at)}, which is {training.describe(index)}; see `plsc dataset duplicates`"
        )
    twins = [
        at for at, first in _repeats(dataset.images).items() if labels[at] != labels[first] and is_kept[at]
    ]
    if twins:
        notes.append(
            f"{len(set(labels[twins])):,} class(es) that share an image with another, such as "
            f"{dataset.describe(twins[0])}"
        )
    is_kept &= ~np.isin(labels, labels[twins])
    if broken:
        problem = next(iter(broken.values()))
        notes.append(f"{len(broken):,} broken image(s), such as {problem}")
    is_kept[list(broken)] = False
    if len(set(labels[is_kept])) < 2:
        raise UserError(f"holdout_share leaves nothing to score, without {'; '.join(notes)}")
    report_left_out(name, notes)
    return without_repeats(dataset.part(np.flatnonzero(is_kept)), name)


def _untrained(images: ImageSource, name: str, training: TrainingImages, may_leave_out: bool) -> np.ndarray:
    """The indices of the images that are not trained on. Public sets have a few copies across splits."""
    found, share = training.among(images)
    if found:
        at, index = next(iter(found.items()))
        ours = images.describe(at)
        theirs = training.describe(index)
        example = ours if ours == theirs else f"{ours}, which is {theirs}"
        if share >= 0.5 or not may_leave_out:
            raise Ambiguous(
                f"val_targets: {name} has images that are trained on, such as {example}. Give another split "
                "or another set, or set holdout_share to validate on classes of the training data"
            )
        report_left_out(name, [f"{len(found):,} image(s) that are trained on, such as {example}"])
    return np.delete(np.arange(len(images)), list(found))


def _refuse_broken(images: ImageSource) -> None:
    step = len(images) // _MOST_DECODED + 1
    first = next(_broken(images, range(0, len(images), step)), None)
    if first:
        _, problem = first
        raise UserError(f"val_targets: {problem}")


def _broken(images: ImageSource, indices: range) -> Iterator[tuple[int, str]]:
    for index in indices:
        try:
            images.read_checked(index)
        except BrokenImage as error:
            yield index, str(error)


def _digests(images: ImageSource) -> Iterator[tuple[int, bytes]]:
    for index in range(len(images)):
        try:
            yield index, _digest(images.read(index))
        except BrokenImage:
            continue  # Decoding reports it.


def _digest(encoded: bytes) -> bytes:
    return hashlib.sha1(encoded, usedforsecurity=False).digest()
