"""A gallery: enrolled identities that can be searched, changed and saved."""

import logging
import os
import shlex
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import ArrayLike

from plsc.data import ImageSource
from plsc.distributed import job
from plsc.drafts import locked
from plsc.errors import UserError
from plsc.evaluation import embed_all
from plsc.evaluation.embedding import ForgivingImages, unit_rows
from plsc.evaluation.searching import nearest_identities
from plsc.models.given_images import GivenImages, ImageLike, LandmarksLike
from plsc.models.identity import are_alike
from plsc.models.model import Model
from plsc.search import compatibility
from plsc.search.enrolment import Addition, Edit, Enrolment, Removal
from plsc.search.gallery_file import Stamp, read_gallery, stamp_of, write_gallery
from plsc.search.rows import Rows

log = logging.getLogger(__name__)


class Match(NamedTuple):
    """A search result: the `identity`, its `cosine` to the query, and the `path` of its nearest image."""

    identity: str
    cosine: float
    path: str


class Matches(list[Match]):
    """One query's matches, nearest first. If its image could not be searched, `problem` says why."""

    problem: str | None = None


@dataclass
class _KnownFile:
    """A file that a gallery was loaded from or saved to."""

    stamp: Stamp  # as it was then
    class_depth: int | None = None
    trust: bool = False
    unsaved: list[Edit] = field(default_factory=list)


class Gallery:
    """The enrolled identities and the embeddings of their images. `Gallery(model)` makes an empty one.

    Several threads may use one gallery at once.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._enrolment = Enrolment()
        self._files: dict[Path, _KnownFile] = {}
        self._lock = threading.Lock()
        self._process = os.getpid()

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
        gallery = cls(model)
        file = Path(os.path.expanduser(path)).absolute()
        known = _KnownFile({}, class_depth, trust)
        if file.exists() or not missing_ok:
            gallery._enrolment, known.stamp = gallery._read(file, known)
        gallery._files[file.resolve()] = known
        return gallery

    @property
    def identities(self) -> list[str]:
        """The enrolled names, sorted."""
        return sorted({name for part in self._enrolment.parts for name in part.names})

    def add(self, identity: str, images: Iterable[ImageLike], landmarks: LandmarksLike | None = None) -> None:
        """Enrol images under a new or an existing name. If one image cannot be read, none is added.

        `images` and `landmarks` are as for `Model.embed`.
        """
        name = _checked_name(identity)
        given = GivenImages(images, self.model.preprocessing.array)
        size = self.model.embedder.image_size
        if not len(given):
            raise UserError(f"there are no images to add for {identity!r}")
        faces = given.aligned(landmarks, size)
        with job.alone():
            embeddings = embed_all(self.model.embedder, self.fit(faces), self.model.options())
        paths = list(map(given.path, range(len(given))))
        rows = Rows([name] * len(given), paths, embeddings)
        self.add_rows(rows, compatibility.alignment_of(faces, size))

    def add_embeddings(self, identity: str, embeddings: ArrayLike) -> None:
        """Enrol float `[n, embedding_size]` rows under a new or an existing name. They are normalised.

        They must come from this gallery's model, which cannot be checked.
        """
        name = _checked_name(identity)
        rows = _checked_embeddings(embeddings, self.model.embedding_size)
        if not len(rows):
            raise UserError(f"there are no embeddings to add for {identity!r}")
        self.add_rows(Rows([name] * len(rows), [""] * len(rows), rows), None)

    def remove(self, identity: str) -> None:
        """Remove a name with all its embeddings."""
        if not isinstance(identity, str) or not self._edit(Removal((normalize("NFC", identity),))):
            raise UserError(f"the gallery has no identity {identity!r}")

    def search(
        self,
        images: Iterable[ImageLike],
        top_k: int = 1,
        landmarks: LandmarksLike | None = None,
        threshold: float | None = None,
    ) -> list[Matches]:
        """For each image, return a list of its `top_k` nearest identities. Each entry is a `Match`.

        An identity's score is the cosine of its nearest image, and equal scores are in the order of their
        names. Only matches above `threshold` are returned. An image that cannot be searched gets an empty
        list, whose attribute `problem` gives the reason.
        """
        _check_limits(top_k, threshold)
        given = GivenImages(images, self.model.preprocessing.array)
        faces = given.aligned(landmarks, self.model.embedder.image_size)
        with job.alone():
            return list(self.search_images(faces, top_k, threshold))

    def search_embeddings(
        self, embeddings: ArrayLike, top_k: int = 1, threshold: float | None = None
    ) -> list[Matches]:
        """As `search`, for float `[n, embedding_size]` rows from this gallery's model."""
        _check_limits(top_k, threshold)
        queries = _checked_embeddings(embeddings, self.model.embedding_size)
        return list(self._matches(queries, top_k, threshold, {}))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the gallery to a .npz file, atomically.

        If the gallery was loaded from this file or saved to it before, changes that others have saved there
        since are kept. Any other gallery with different contents is replaced only with `overwrite`, which
        discards all that the file holds.
        """
        file = Path(os.path.expanduser(path)).resolve()
        with self._turn(), locked(file):
            known = self._files.get(file)
            merged = self._enrolment
            if file.exists() and (overwrite or not known):
                self._refuse_to_replace(file, overwrite)
            elif file.exists() and known and not (known.stamp and known.stamp == stamp_of(file)):
                merged, _ = self._read(file, known)
                for edit in known.unsaved:
                    merged = merged.after(edit)
            stamp = self._write(file, merged)
            others = [each for each in self._files.values() if each is not known]
            if others and merged is not self._enrolment:
                learnt = self._enrolment.edits_towards(merged)
                for each in others:
                    each.unsaved += learnt
            self._enrolment = merged
            self._files[file] = replace(known, stamp=stamp, unsaved=[]) if known else _KnownFile(stamp)

    @property
    def is_the_teachers(self) -> bool:
        return self._enrolment.is_the_teachers

    def fit(self, images: ImageSource) -> ImageSource:
        return compatibility.fit_for(self._enrolment.alignment, images)

    def add_rows(self, rows: Rows, alignment: str | None) -> None:
        self._edit(Addition(rows, alignment))

    def add_gallery(self, other: "Gallery") -> None:
        enrolment = other._enrolment
        for part in enrolment.parts:
            self.add_rows(part, enrolment.alignment)

    def search_images(
        self, images: ImageSource, top_k: int, threshold: float | None = None, progress: bool = False
    ) -> Iterator[Matches]:
        """Call on every rank. Each embeds its share now, and the matches are computed as they are taken."""
        forgiving = ForgivingImages(self.fit(images))
        queries = embed_all(self.model.embedder, forgiving, self.model.options(progress=progress))
        return self._matches(queries, top_k, threshold, forgiving.problems())

    def _matches(
        self, queries: np.ndarray, top_k: int, threshold: float | None, problems: dict[int, str]
    ) -> Iterator[Matches]:
        parts = self._enrolment.parts
        found = zip(
            *(nearest_identities(queries, part.embeddings, part.ends, top_k) for part in parts), strict=True
        )

        def matches(index: int) -> Matches:
            nearest: dict[str, Match] = {}
            candidates = [
                Match(str(part.identities[row]), cosine, str(part.paths[row]))
                for part, own in zip(parts, next(found, ()), strict=True)
                for _, row, cosine in own
                if threshold is None or cosine > threshold
            ]
            for match in sorted(candidates, key=lambda each: (-each.cosine, each.identity)):
                nearest.setdefault(match.identity, match)
            result = Matches([] if index in problems else list(nearest.values())[:top_k])
            result.problem = problems.get(index)
            return result

        return map(matches, range(len(queries)))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A lock that another thread held at a fork is never released in the child."""
        if self._process != os.getpid():
            # The process is checked again, since another of its threads may have just taken the lock.
            if self._lock.locked() and self._process != os.getpid():
                raise UserError(
                    "this process was forked while another thread edited the gallery: load it again here"
                )
            self._process = os.getpid()
        with self._lock:
            yield

    def _edit(self, edit: Edit) -> bool:
        """Returns whether it changed anything."""
        with self._turn():
            edited = self._enrolment.after(edit)
            if len(edited) == len(self._enrolment):
                return False
            self._enrolment = edited
            for known in self._files.values():
                known.unsaved.append(edit)
            return True

    def _read(self, file: Path, known: _KnownFile) -> tuple[Enrolment, Stamp]:
        rows, origin, stamp = read_gallery(file, known.class_depth)
        parts = (rows,) if len(rows) else ()
        if compatibility.is_the_teachers(origin, self.model):
            teacher = shlex.quote(origin.model or "")
            log.warning(
                f"{file} was made by this model's teacher. Neither model's own threshold holds between "
                f"the two: measure it with `plsc validation --gallery_model {teacher}`"
            )
            return Enrolment(parts, origin.alignment, origin, is_the_teachers=True), stamp
        alignment = compatibility.checked_alignment(file, rows, origin, self.model, known.trust)
        return Enrolment(parts, alignment, origin), stamp

    def _write(self, file: Path, enrolment: Enrolment) -> Stamp:
        origin = enrolment.origin
        # A full record stays, so that it cannot drift through a series of models that are nearly alike.
        if not origin or (origin.model_sketch is None and not enrolment.is_the_teachers):
            origin = compatibility.origin_of(self.model, None)
        nothing = Rows([], [], np.empty((0, self.model.embedding_size), np.float32))
        return write_gallery(
            file, enrolment.parts or [nothing], replace(origin, alignment=enrolment.alignment)
        )

    def _refuse_to_replace(self, file: Path, overwrite: bool) -> None:
        """Only a gallery is replaced. One that differs may have enrolments or removals that we never saw."""
        if not file.stat().st_size:
            return
        theirs = read_gallery(file, class_depth=1).rows
        parts = self._enrolment.parts
        if overwrite or not (parts or len(theirs)):
            return
        if len(theirs) == len(self._enrolment):
            own = Rows.joined(parts)
            if (own.identities == theirs.identities).all() and are_alike(own.embeddings, theirs.embeddings):
                return
        raise UserError(
            f"{file} holds another gallery, whose edits would be lost. Open it with Gallery.load to edit it, "
            "or save with overwrite=True to replace it"
        )


def _checked_name(identity: object) -> str:
    if not isinstance(identity, str) or not identity.strip() or "\0" in identity:
        raise UserError(f"an identity is a name, not {identity!r}")
    return normalize("NFC", identity)


def _check_limits(top_k: Any, threshold: Any) -> None:
    if not isinstance(top_k, Integral) or top_k < 1:
        raise UserError(f"top_k must be a whole number, 1 or more, not {top_k!r}")
    is_number = isinstance(threshold, Real) and not isinstance(threshold, bool)
    if threshold is not None and not (is_number and -1 <= threshold <= 1):
        raise UserError(f"threshold must be a cosine from -1 to 1, not {threshold!r}")


def _checked_embeddings(given: ArrayLike, size: int) -> np.ndarray:
    """A float32 copy, with rows of unit length."""
    wanted = f"embeddings must be floats of shape [n, {size}]"
    try:
        rows = np.asarray(given)
    except (ValueError, TypeError):
        raise UserError(f"{wanted}, in rows of one length") from None
    if rows.shape == (0,):
        return np.empty((0, size), np.float32)
    if rows.dtype.kind not in "fiu" or rows.shape[1:] != (size,):
        advice = "; for one embedding, write [row]" if rows.shape == (size,) else ""
        raise UserError(f"{wanted}, not {rows.dtype} {list(rows.shape)}{advice}")
    with np.errstate(over="ignore", invalid="ignore"):
        rows = unit_rows(rows.astype(np.float32, copy=False))
    is_usable = np.isfinite(rows).all(axis=1) & rows.any(axis=1)
    if not is_usable.all():
        raise UserError(f"embedding {is_usable.argmin()} is zero or not finite")
    return rows
