"""A gallery: enrolled identities that can be searched, changed and saved."""

import logging
import os
import shlex
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from plsc.data import ImageSource
from plsc.distributed import job
from plsc.errors import UserError
from plsc.evaluation import embed_all
from plsc.evaluation.embedding import ForgivingImages
from plsc.evaluation.searching import nearest_identities
from plsc.models.given_images import GivenImages, ImageLike, LandmarksLike
from plsc.models.model import Model
from plsc.search import compatibility
from plsc.search.gallery_file import Origin, locked, read_gallery, write_gallery
from plsc.search.rows import Rows

log = logging.getLogger(__name__)


class Match(NamedTuple):
    """A search result: the `identity`, its `cosine` to the query, and the `path` of its nearest image."""

    identity: str
    cosine: float
    path: str


class Matches(list[Match]):
    """Nearest first. It is empty for an image that could not be searched, and `problem` then says why."""

    problem: str | None = None


class Gallery:
    """The enrolled identities and the embeddings of their images. `Gallery(model)` makes an empty one.

    Several threads may use one gallery at once.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._alignment: str | None = None
        # Each part is at most half the one before it, so that enrolling does not copy the whole gallery.
        self._parts: tuple[Rows, ...] = ()
        self._lock = threading.RLock()
        self._file: tuple[Path, int | None, bool] | None = None  # with the arguments that it was read with
        self._unsaved: list[Rows | str] = []  # additions, and the names of removed identities
        self._of_the_teacher: Origin | None = None

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Model,
        *,
        missing_ok: bool = False,
        class_depth: int | None = None,
        trust: bool = False,
    ) -> "Gallery":
        """Open a file that `save`, `plsc gallery` or `plsc inference` wrote with the same model.

        - `missing_ok` returns an empty gallery if the file does not exist.
        - `class_depth` is the folder level that names the identity, for embeddings of nested folders.
        - `trust` accepts a file whose model is not recorded and cannot be verified.

        A gallery of the model's teacher opens too. You can search it and remove identities, but not add any.
        """
        gallery, file = cls(model), Path(os.path.expanduser(path)).absolute()
        if file.exists() or not missing_ok:
            rows, origin = read_gallery(file, class_depth)
            if compatibility.is_the_teachers(origin, model):
                gallery.add_rows(rows, origin.alignment)
                gallery._of_the_teacher = origin
                teacher = shlex.quote(origin.model or "")
                log.warning(
                    f"{file} was made by this model's teacher. Neither model's own threshold holds between "
                    f"the two: measure it with `plsc validation --gallery_model {teacher}`"
                )
            else:
                gallery.add_rows(rows, compatibility.checked_alignment(file, rows, origin, model, trust))
        gallery._file, gallery._unsaved = (file.resolve(), class_depth, trust), []
        return gallery

    @property
    def identities(self) -> list[str]:
        """The enrolled names, sorted."""
        return sorted({name for part in self._parts for name in part.identities[part.ends - 1].tolist()})

    def add(self, identity: str, images: Iterable[ImageLike], landmarks: LandmarksLike | None = None) -> None:
        """Enrol images under a new or an existing name. If one image cannot be read, none is added.

        `images` and `landmarks` are as for `Model.embed`.
        """
        if not isinstance(identity, str) or not identity.strip() or "\0" in identity:
            raise UserError(f"an identity is a name, not {identity!r}")
        given, size = GivenImages(images, self.model.preprocessing.array), self.model.embedder.image_size
        if not len(given):
            raise UserError(f"there are no images to add for {identity!r}")
        faces = given.aligned(landmarks, size)
        with job.alone():
            embeddings = embed_all(self.model.embedder, self.fit(faces), self.model.options())
        rows = Rows.of(
            [normalize("NFC", identity)] * len(given), list(map(given.path, range(len(given)))), embeddings
        )
        self.add_rows(rows, compatibility.alignment_of(faces, size))

    def remove(self, identity: str) -> None:
        """Remove a name with all its embeddings."""
        with self._lock:
            parts = self._parts
            self._remove(name := normalize("NFC", identity))
            if sum(map(len, self._parts)) == sum(map(len, parts)):
                raise UserError(f"the gallery has no identity {identity!r}")
            self._unsaved = [each if isinstance(each, str) else each.without(name) for each in self._unsaved]
            self._unsaved += [name] if self._file else []

    def search(
        self, images: Iterable[ImageLike], top_k: int = 1, landmarks: LandmarksLike | None = None
    ) -> list[Matches]:
        """For each image, return a list of its `top_k` nearest identities. Each entry is a `Match`.

        An identity's score is the cosine of its nearest image. An image that cannot be searched gets an empty
        list, whose attribute `problem` gives the reason.
        """
        if not isinstance(top_k, int | np.integer) or top_k < 1:
            raise UserError(f"top_k must be a whole number, 1 or more, not {top_k!r}")
        faces = GivenImages(images, self.model.preprocessing.array).aligned(
            landmarks, self.model.embedder.image_size
        )
        with job.alone():
            return list(self.search_images(faces, top_k))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the gallery to a .npz file, atomically.

        If the gallery was loaded from this file, changes that others have saved there since are kept.
        """
        file = Path(os.path.expanduser(path)).resolve()
        with self._lock, locked(file):
            if self._file and self._file[0] == file and file.exists():
                current = Gallery.load(file, self.model, class_depth=self._file[1], trust=self._file[2])
                for change in self._unsaved:
                    current._remove(change) if isinstance(change, str) else current.add_rows(
                        change, self._alignment
                    )
                self._parts, self._alignment = current._parts, current._alignment
                self._of_the_teacher = current._of_the_teacher
            elif file.exists():
                read_gallery(file, class_depth=1)  # Only a gallery is replaced.
            nothing = Rows.of([], [], np.empty((0, self.model.embedding_size), np.float32))
            self._parts = (Rows.joined(self._parts or [nothing]),)
            origin = self._of_the_teacher or compatibility.origin_of(self.model, self._alignment)
            write_gallery(file, self._parts[0], origin)
            if not self._file or self._file[0] == file:
                self._file, self._unsaved = self._file or (file, None, False), []

    def fit(self, images: ImageSource) -> ImageSource:
        return compatibility.fit_for(self._alignment, images)

    def add_rows(self, rows: Rows, alignment: str | None) -> None:
        if self._of_the_teacher:
            raise UserError(
                f"this gallery holds the embeddings of the teacher {self._of_the_teacher.model}: enrol with "
                "that model, or into a second gallery"
            )
        with self._lock:
            self._alignment, parts = compatibility.combined(self._alignment, alignment), [*self._parts, rows]
            while len(parts) > 1 and 2 * len(parts[-1]) > len(parts[-2]):
                parts[-2:] = [Rows.joined(parts[-2:])]
            self._parts = tuple(parts)
            self._unsaved += [rows] if self._file else []

    def add_gallery(self, other: "Gallery") -> None:
        for part in other._parts:
            self.add_rows(part, other._alignment)

    def search_images(self, images: ImageSource, top_k: int, progress: bool = False) -> Iterator[Matches]:
        """Call on every rank. Each embeds its share now, and the matches are computed as they are taken."""
        forgiving, parts = ForgivingImages(self.fit(images)), list(filter(len, self._parts))
        queries = embed_all(self.model.embedder, forgiving, self.model.options(progress=progress))
        problems = forgiving.problems()
        found = zip(
            *(nearest_identities(queries, part.embeddings, part.ends, top_k) for part in parts), strict=True
        )

        def matches(index: int) -> Matches:
            nearest: dict[str, Match] = {}
            candidates = [
                Match(str(part.identities[row]), cosine, str(part.paths[row]))
                for part, own in zip(parts, next(found, ()), strict=True)
                for _, row, cosine in own
            ]
            for match in sorted(candidates, key=lambda each: -each.cosine):
                nearest.setdefault(match.identity, match)
            result = Matches([] if index in problems else list(nearest.values())[:top_k])
            result.problem = problems.get(index)
            return result

        return map(matches, range(len(queries)))

    def _remove(self, identity: str) -> None:
        self._parts = tuple(filter(len, (part.without(identity) for part in self._parts)))
        self._alignment = self._alignment if self._parts else None
