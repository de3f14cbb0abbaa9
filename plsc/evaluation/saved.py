"""Embeddings in a .npz file, with a record of the model that made them."""

import logging
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from plsc.data import GeneratedIdentities
from plsc.errors import UserError
from plsc.evaluation.embedding import embed_all
from plsc.evaluation.protocol import Embedder, Options

log = logging.getLogger(__name__)

# Between the unit embeddings of one model on two runtimes. It allows for a GPU's TF32.
_SAME_MODEL_DISTANCE = 0.01


def signature(embedder: Embedder, mirror: bool) -> np.ndarray:
    """A model's embeddings of some fixed pictures. They know it in any format and under any name.

    Users' files hold these, so the pictures must never change.
    """
    return embed_all(embedder, GeneratedIdentities(4, 1).images, Options(mirror))


def write_embeddings(
    file: Path, paths: Sequence[Path], embeddings: np.ndarray, model: str, mirror: bool, signed: np.ndarray
) -> None:
    with open(file, "wb") as stream:
        names = np.array(list(map(os.fspath, paths)))
        np.savez(
            stream, paths=names, embeddings=embeddings, model=model, mirror=mirror, model_signature=signed
        )


def read_embeddings(file: Path, signed: np.ndarray, mirror: bool) -> tuple[list[str], np.ndarray]:
    """Paths and embeddings, if the model with this signature made them."""
    try:
        with np.load(file) as saved:
            arrays = dict(saved)
        paths, embeddings = arrays["paths"], arrays["embeddings"].astype(np.float32, copy=False)
    except (ValueError, KeyError, TypeError, EOFError, AttributeError, zipfile.BadZipFile):
        raise UserError(f"{file} is not a file of `plsc inference --output`, or it is damaged") from None
    if (
        embeddings.ndim != 2
        or paths.shape != embeddings.shape[:1]
        or paths.dtype.kind != "U"
        or not len(paths)
    ):
        raise UserError(f"{file} must hold `paths`, and a row of `embeddings` for each")
    if arrays.get("mirror", mirror) != mirror:
        raise UserError(f"{file} was made with --mirror {not mirror}: give that here too, or make it again")
    theirs = arrays.get("model_signature", signed)
    alike = (
        theirs.shape == signed.shape and np.linalg.norm(theirs - signed, axis=1).max() < _SAME_MODEL_DISTANCE
    )
    if not alike or embeddings.shape[1] != signed.shape[1]:
        raise UserError(
            f"{file} was made by another model ({arrays.get('model', 'not recorded')}), whose "
            "embeddings do not "
            "compare with this one's: make it again with `plsc inference`"
        )
    if "model_signature" not in arrays:
        log.warning("%s does not record its model; if that was another, the results mean nothing", file)
    lengths = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings))
    for row in np.flatnonzero(~np.isfinite(lengths))[:1]:
        raise UserError(f"{file}: the embedding of {paths[row]} is not finite")
    if np.abs(lengths - 1).max() > 1e-5:
        embeddings /= np.maximum(lengths, 1e-30)[:, None]
    return paths.tolist(), embeddings
