"""Find each image's nearest identities in a gallery, judge them by a threshold, and write a CSV."""

import argparse
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from plsc.commands.inference import image_paths
from plsc.commands.model_flags import add_model_flags, open_model
from plsc.commands.output_files import check_writable, replacing
from plsc.commands.parser import Parser, add_setting, path, typed
from plsc.data import ImageFiles
from plsc.data.dataset import group_by_class
from plsc.data.files import class_of, warn_if_nested
from plsc.data.names import text_labels
from plsc.errors import UserError

log = logging.getLogger(__name__)

_COLUMNS = ("image", "rank", "identity", "match", "cosine", "accepted")


def main(arguments: Sequence[str]) -> None:
    flags = _parse(arguments)
    is_saved = flags.gallery.is_file()
    if is_saved and flags.gallery.suffix.lower() != ".npz":
        raise UserError(f"--gallery {flags.gallery} is neither a folder for each identity nor a .npz file")
    paths = [] if is_saved else list(map(os.fspath, image_paths("--gallery", flags.gallery)))
    images = image_paths("--image_path", flags.image_path)
    check_writable(flags.output, ".csv")
    model = open_model(flags)
    from plsc.distributed import job
    from plsc.evaluation import embed_all, saved
    from plsc.evaluation.searching import nearest_identities
    from plsc.evaluation.spreadsheet import write_table

    if is_saved:
        paths, gallery = saved.read_embeddings(
            flags.gallery, saved.signature(model.embedder, model.mirror), model.mirror
        )
    else:
        gallery = embed_all(model.embedder, ImageFiles.of(paths), model.options)
    queries = embed_all(model.embedder, ImageFiles.of(images), model.options)
    if job.rank() > 0:
        return
    order, names, class_ends = group_by_class(_identities(paths, flags))
    gallery = gallery if (np.diff(order) == 1).all() else gallery[order]
    limit, accepted = flags.threshold, set()

    def rows() -> Iterator[Sequence[object]]:
        for image, matches in zip(
            images, nearest_identities(queries, gallery, class_ends, flags.top_k), strict=True
        ):
            for rank, (identity, match, cosine) in enumerate(matches, 1):
                verdict = "" if limit is None else str(cosine > limit)
                accepted.update([image] if verdict == "True" else [])
                yield (
                    os.fspath(image),
                    rank,
                    names[identity].decode(errors="replace"),
                    paths[order[match]],
                    round(cosine, 7),
                    verdict,
                )

    with replacing(flags.output) as scratch:
        write_table(scratch, _COLUMNS, rows())
    verdicts = (
        "no --threshold, so none is accepted or rejected"
        if limit is None
        else f"{len(accepted):,} above {limit:g}"
    )
    print(f"Wrote {flags.output}: {len(images):,} image(s) against {len(names):,} identities; {verdicts}")
    model.say_which()


def _identities(paths: list[str], flags: argparse.Namespace) -> np.ndarray:
    """Each image's folder, from the one that holds them all."""
    own = [os.path.dirname(each) for each in paths]
    whole = {folder: os.path.abspath(folder) for folder in set(own)}
    top = os.path.commonpath(list(whole.values()))
    if flags.gallery.is_dir():
        top = os.path.abspath(flags.gallery)
    elif len(whole) == 1:
        top = os.path.dirname(top)
    inner = {folder: os.path.relpath(each, top) for folder, each in whole.items()}
    if "." in inner.values():
        log.warning("%s: the images outside its folders count as one identity", flags.gallery)
    if flags.class_depth is None:
        warn_if_nested(flags.gallery, sorted(inner.values()))
    names = [
        os.path.basename(top) if each == "." else class_of(each, flags.class_depth) for each in inner.values()
    ]
    places = {folder: place for place, folder in enumerate(inner)}
    return text_labels(names)[[places[folder] for folder in own]]


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("plsc search", __doc__)
    add_model_flags(parser)
    add = parser.add_argument
    add(
        "--gallery",
        type=path,
        required=True,
        metavar="FOLDER_OR_NPZ",
        help="a folder for each identity, or its .npz",
    )
    add("--image_path", type=path, required=True, metavar="FILE_OR_FOLDER")
    add("--output", type=path, required=True, metavar="OUT.csv")
    add("--top_k", type=typed(PositiveInt), default=1, help="identities for each image (default: 1)")
    cosine = Annotated[float, Field(ge=-1, le=1)]
    add(
        "--threshold", type=typed(cosine), help="accept above this cosine; take validation's search_threshold"
    )
    add_setting(parser, "class_depth")
    return parser.parse_args(arguments)
