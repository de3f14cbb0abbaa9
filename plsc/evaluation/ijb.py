"""IJB-B and IJB-C 1:1 verification, where a template of many images and videos stands for a person."""

from pathlib import Path

import numpy as np

from plsc.data import ImageFiles
from plsc.data.images.alignment import AlignedFaces
from plsc.distributed import job
from plsc.evaluation import ijb_files
from plsc.evaluation.details import Details
from plsc.evaluation.embedding import Embedded, embed_share, gather_rows, unit_rows
from plsc.evaluation.protocol import Embedder, Options, Result
from plsc.evaluation.roc import Roc

_USUAL_FARS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
# Few enough for both sides of the pairs to stay in cache.
_PAIRS_AT_ONCE = 128
_TEMPLATES_AT_ONCE = 1024


class IjbTarget:
    """`root` holds `loose_crop` and `meta`. All tables are checked now, before any image is embedded."""

    def __init__(self, root: Path, prefix: str) -> None:
        meta = root / "meta"
        pictures = root / "loose_crop"
        faces = ijb_files.read_faces(meta / f"{prefix}_name_5pts_score.txt", pictures)
        membership = ijb_files.read_membership(meta / f"{prefix}_face_tid_mid.txt", faces["image"])
        template_ids, self._template_of = np.unique(membership["template"], return_inverse=True)
        self._templates = len(template_ids)
        self._pairs, self._same = ijb_files.read_pairs(
            meta / f"{prefix}_template_pair_label.txt", template_ids
        )
        self._faces = AlignedFaces(
            ImageFiles.of(faces["image"], pictures), faces["landmarks"].copy().__getitem__
        )
        # A mean within each media and a sum over the media is one weighted sum, which needs no stored image.
        self._weights = faces["score"] / _images_in_own_media(membership)

    def evaluate(self, embedder: Embedder, options: Options) -> Result:
        templates = self._pool(embedder, options)
        enrolled = self._pool(*options.gallery_model) if options.gallery_model else templates
        roc = Roc(pair_scores(templates, self._pairs, enrolled), self._same)
        counts = {"pairs": len(self._pairs), "templates": self._templates}
        summary, notes = roc.figures(options.fars, _USUAL_FARS)
        details = Details(roc.curves(), None, Details.working_point(summary))
        return Result(summary | counts, roc, details, notes)

    def _pool(self, embedder: Embedder, options: Options) -> np.ndarray:
        sums = np.zeros((self._templates, embedder.embedding_size))

        def add(batch: Embedded) -> None:
            np.add.at(sums, self._template_of[batch.indices], batch.raw * self._weights[batch.indices, None])

        embed_share(embedder, self._faces, options, add)
        templates = np.empty(sums.shape, np.float32)
        for start in range(0, self._templates, _TEMPLATES_AT_ONCE):
            part = slice(start, start + _TEMPLATES_AT_ONCE)
            templates[part] = unit_rows(np.sum(job.all_gather_array(sums[part]), axis=0))
        return templates


def pair_scores(templates: np.ndarray, pairs: np.ndarray, enrolled: np.ndarray | None = None) -> np.ndarray:
    """On every rank, the dot product of each pair of rows. The first is a row of `enrolled`, if given."""
    enrolled = templates if enrolled is None else enrolled
    share = np.array_split(pairs, job.world_size())[job.rank()]
    scores = np.empty(len(share), np.float32)
    for start in range(0, len(share), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        first = enrolled[share[part, 0]]
        second = templates[share[part, 1]]
        np.einsum("ij,ij->i", first, second, out=scores[part])
    return gather_rows([scores])


def _images_in_own_media(membership: np.ndarray) -> np.ndarray:
    keys = np.stack([membership["template"], membership["media"]], axis=1)
    _, groups, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    return sizes[groups.reshape(-1)]
