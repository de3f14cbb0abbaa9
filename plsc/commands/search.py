"""`plsc search`."""

import argparse
import logging
from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import Field, PositiveInt

from plsc.commands.gallery import add_gallery_flags, enrol_folder
from plsc.commands.inference import image_paths
from plsc.commands.model_flags import add_model_flags, landmarks_of, open_model, say_which
from plsc.commands.output_files import check_replaceable
from plsc.commands.parser import command_parser, path, typed
from plsc.data import ImageFiles
from plsc.data.recognising import SET_SUFFIXES
from plsc.distributed import job
from plsc.drafts import replacing
from plsc.errors import UserError
from plsc.evaluation.spreadsheet import is_written_table, write_table
from plsc.search.gallery import Gallery

log = logging.getLogger(__name__)

_COLUMNS = ("image", "rank", "identity", "match", "cosine", "accepted")


def main(arguments: Sequence[str]) -> None:
    flags = _parse(arguments)
    for each in flags.gallery:
        if not each.is_dir() and not each.name.lower().endswith((".npz", *SET_SUFFIXES)):
            if not each.exists():
                raise UserError(f"--gallery {each} does not exist")
            raise UserError(f"--gallery {each} is neither a folder for each identity nor a .npz file")
    paths = image_paths("--image_path", flags.image_path)
    check_replaceable(flags.output, ".csv", lambda file: is_written_table(file, _COLUMNS))
    landmarks = landmarks_of(flags)
    model = open_model(flags)
    gallery = Gallery(model)
    of_the_teacher = []
    for each in flags.gallery:
        if each.is_dir() or each.suffix.lower() != ".npz":
            enrol_folder(gallery, each, flags, landmarks)
            continue
        loaded = Gallery.load(each, model, class_depth=flags.class_depth, trust=flags.trust_gallery)
        gallery.add_gallery(loaded)
        if loaded.is_the_teachers:
            of_the_teacher.append(each)
    if 0 < len(of_the_teacher) < len(flags.gallery):
        raise UserError(
            f"{of_the_teacher[0]} was made by this model's teacher, so its cosines do not compare with those "
            "of the other galleries; search it separately"
        )
    identities = gallery.identities
    if not identities:
        raise UserError("the gallery has no identities")
    images = model.options(landmarks=landmarks).seen(ImageFiles.of(paths), model.embedder)
    found = gallery.search_images(images, flags.top_k, progress=True)
    if job.rank() > 0:
        return
    limit = flags.threshold
    accepted = set()
    problems = []

    def rows() -> Iterator[Sequence[object]]:
        for image, matches in zip(paths, found, strict=True):
            if matches.problem:
                problems.append(f"{image}: {matches.problem}")
                yield image, "", "", f"not searched: {matches.problem}", "", "" if limit is None else "False"
            for rank, match in enumerate(matches, 1):
                verdict = "" if limit is None else str(match.cosine > limit)
                if limit is not None and match.cosine > limit:
                    accepted.add(image)
                yield image, rank, match.identity, match.path, round(match.cosine, 7), verdict
        if len(problems) == len(paths):
            raise UserError(f"no image could be searched; {problems[0]}")

    with replacing(flags.output) as scratch:
        write_table(scratch, _COLUMNS, rows())
    if problems:
        log.warning(f"{len(problems):,} image(s) could not be searched, such as {problems[0]}")
    if limit is None:
        verdicts = "no --threshold, so none is accepted or rejected"
    else:
        verdicts = f"{len(accepted):,} above {limit:g}"
    print(f"Wrote {flags.output}: {len(paths):,} image(s) against {len(identities):,} identities; {verdicts}")
    say_which(model)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = command_parser("search")
    add_model_flags(parser)
    add = parser.add_argument
    add(
        "--gallery",
        type=path,
        required=True,
        nargs="+",
        action="extend",
        metavar="FOLDER_OR_NPZ",
        help="One or more galleries. Each is a .npz file, a folder of identities, or another dataset.",
    )
    add(
        "--image_path",
        type=path,
        required=True,
        metavar="FILE_OR_FOLDER",
        help="The image or the folder of images to search for.",
    )
    add("--output", type=path, required=True, metavar="OUT.csv", help="The CSV file to write the matches to.")
    add(
        "--top_k",
        type=typed(PositiveInt),
        default=1,
        help="The number of identities to list for each image. Default: 1.",
    )
    cosine = Annotated[float, Field(ge=-1, le=1)]
    add(
        "--threshold",
        type=typed(cosine),
        help="Accept a match above this cosine. Use the search_threshold that `plsc validation` measures.",
    )
    add_gallery_flags(parser)
    return parser.parse_args(arguments)
