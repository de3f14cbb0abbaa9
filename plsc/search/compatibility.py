"""Whether embeddings can be compared: they must come from one model, and from faces that are framed alike."""

import os
from pathlib import Path

import numpy as np

from plsc.data import BrokenImage, ImageFiles, ImageSource
from plsc.data.images.alignment import SIZE, AlignedFaces, some_sizes
from plsc.data.images.sources import SelectedImages
from plsc.errors import UserError
from plsc.models.identity import ModelIdentity, are_alike
from plsc.models.model import Model
from plsc.preprocessing import Resizing
from plsc.search.gallery_file import Origin
from plsc.search.rows import Rows
from plsc.settings.values import Size, shown_size, sides

# Faces were aligned by their landmarks, or came as crops of the model's size, or were only resized.
LANDMARKS = "landmarks"
CROPS = "crops"
NONE = "none"
_VERIFIED_IMAGES = 8


def origin_of(model: Model, alignment: str | None) -> Origin:
    own = model.preprocessing
    identity = model.identity
    return Origin(
        model=str(model.source),
        model_signature=identity.signature,
        model_sketch=identity.sketch,
        model_weights=identity.weights,
        model_probe_range=identity.probe_range,
        mirror=own.mirror,
        alignment=alignment,
        **own.resizing._asdict(),
    )


def alignment_of(images: ImageSource, size: Size) -> str:
    if isinstance(images, AlignedFaces):
        return LANDMARKS
    return CROPS if set(some_sizes(images, size).values()) <= {sides(size), sides(SIZE)} else NONE


def combined(first: str | None, second: str | None) -> str | None:
    if {first, second} == {LANDMARKS, NONE}:
        raise UserError(
            "faces that were aligned with landmarks do not compare with images that were not: give landmarks "
            "both for the gallery and for the new images, or for neither"
        )
    return next((each for each in (LANDMARKS, NONE, CROPS) if each in (first, second)), None)


def fit_for(alignment: str | None, images: ImageSource) -> ImageSource:
    """The same images, except that any which does not suit a gallery with this alignment reads as broken."""
    if isinstance(images, AlignedFaces):
        combined(alignment, LANDMARKS)
        return images
    return _CropsOnly(images, np.arange(len(images))) if alignment == LANDMARKS else images


class _CropsOnly(SelectedImages):
    def pixels(self, index: int, size: tuple[int, int]) -> np.ndarray:
        pixels = super().pixels(index, size)
        if pixels.shape[:2] not in (size, sides(SIZE)):
            raise BrokenImage(
                f"the gallery's faces are aligned, and this is no aligned crop of {shown_size(size)}; give "
                "its landmarks"
            )
        return pixels


def is_the_teachers(origin: Origin, model: Model) -> bool:
    """Whether the embeddings are not the model's own, but those of a teacher whose space it shares."""
    theirs = origin.model_identity
    teacher = model.teacher
    if theirs is None or not teacher or model.is_same(theirs):
        return False
    spaces = (
        ModelIdentity.of_teacher(each, mirror) for each in teacher.shared_spaces() for mirror in (False, True)
    )
    return any(each.is_same(theirs, takes_arrays=bool(model.preprocessing.array)) for each in spaces)


def checked_alignment(file: Path, rows: Rows, origin: Origin, model: Model, trusted: bool) -> str | None:
    """Refuse a file of another model. Where it has no record, some of its images are embedded again."""
    own = model.preprocessing
    if origin.mirror not in (None, own.mirror):
        raise UserError(
            f"{file} was made with --mirror {origin.mirror}: give that here too, or make it again"
        )
    is_other = origin.model_identity is not None and not model.is_same(origin.model_identity)
    if is_other or rows.embeddings.shape[1] != model.embedding_size:
        raise UserError(
            f"{file} was made by another model ({origin.model or 'not recorded'}), whose embeddings do not "
            "compare with this one's: make it again with this model"
        )
    theirs = {name: getattr(origin, name) or usual for name, usual in Resizing()._asdict().items()}
    flags = " ".join(f"--{name} {value}" for name, value in theirs.items() if value != getattr(own, name))
    if flags:
        raise UserError(f"{file} was made with {flags}: give that here too, or make it again")
    if trusted or not len(rows) or (origin.alignment and origin.model_signature is not None):
        return origin.alignment
    places, paths = _images_at_hand(file, rows)
    if paths and are_alike(model.embed(paths), rows.embeddings[places]):
        return alignment_of(ImageFiles.of(paths), own.image_size)
    if origin.model_signature is None:
        if paths:
            found = "this model embeds its images differently"
        else:
            found = "its images are missing, so it cannot be verified"
        raise UserError(
            f"{file} does not record its model, and {found}. Make it again, or give --trust_gallery if you "
            "know that this model made it"
        )
    return LANDMARKS if paths else None


def _images_at_hand(file: Path, rows: Rows) -> tuple[list[int], list[str]]:
    places = np.unique(np.arange(_VERIFIED_IMAGES) * len(rows) // _VERIFIED_IMAGES).tolist()
    for folder in (Path(), file.parent):
        paths = {place: os.path.join(folder, rows.paths[place]) for place in places}
        found = {place: path for place, path in paths.items() if os.path.isfile(path)}
        if found:
            return list(found), list(found.values())
    return [], []
