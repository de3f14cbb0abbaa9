"""`plsc inference`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from plsc.commands.model_flags import add_model_flags, landmarks_of, open_model, say_which
from plsc.commands.output_files import check_replaceable
from plsc.commands.parser import command_parser, path
from plsc.data import ImageFiles, find_images
from plsc.distributed import job
from plsc.errors import UserError
from plsc.evaluation import embed_all
from plsc.search.compatibility import alignment_of, origin_of
from plsc.search.gallery_file import is_of_inference, write_embeddings


def main(arguments: Sequence[str]) -> None:
    flags = _parse(arguments)
    paths = _image_paths(flags)
    if flags.output:
        check_replaceable(flags.output, ".npz", is_of_inference)
    landmarks = landmarks_of(flags)
    model = open_model(flags)
    images = model.options(landmarks=landmarks).seen(ImageFiles.of(paths), model.embedder)
    embeddings = embed_all(model.embedder, images, model.options(progress=True))
    if job.rank() > 0:
        return
    if flags.output:
        origin = origin_of(model, alignment_of(images, model.embedder.image_size))
        root = flags.image_path if flags.image_path.is_dir() else flags.image_path.parent
        check_replaceable(flags.output, ".npz", is_of_inference)  # Somebody may have enrolled into it by now.
        write_embeddings(flags.output, paths, embeddings, origin, root=str(root))
        mirrored = ", mirror images added" if origin.mirror else ""
        print(f"Wrote {flags.output}: {len(paths)} x {embeddings.shape[1]} normalised embeddings{mirrored}")
    if flags.compare:
        print(f"cosine similarity {embeddings[0] @ embeddings[1]:.6f}")
    elif not flags.output:
        print(" ".join(f"{value:.7f}" for value in embeddings[0]))
    say_which(model)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = command_parser("inference")
    add_model_flags(parser)
    parser.add_argument(
        "--image_path",
        type=path,
        required=True,
        metavar="FILE_OR_FOLDER",
        help="The image or the folder of images to embed.",
    )
    parser.add_argument(
        "--output",
        type=path,
        metavar="OUT.npz",
        help="Write the embeddings and the images' paths to this NumPy file.",
    )
    parser.add_argument(
        "--compare",
        type=path,
        metavar="FILE",
        help="Print the cosine similarity between this image and --image_path.",
    )
    return parser.parse_args(arguments)


def _image_paths(flags: argparse.Namespace) -> list[str]:
    given = [flags.image_path, flags.compare] if flags.compare else [flags.image_path]
    for folder in filter(Path.is_dir, given):
        if flags.compare:
            raise UserError(f"{folder} is a folder, but --compare takes two image files")
        if not flags.output:
            raise UserError(f"--image_path {folder} is a folder: give --output OUT.npz")
    return [found for each in given for found in image_paths("--image_path", each)]


def image_paths(flag: str, given: Path) -> list[str]:
    """The file itself, or the images at any depth of a folder."""
    if not given.exists():
        raise UserError(f"{given} does not exist")
    found = find_images(given) if given.is_dir() else [given]
    if not found:
        raise UserError(f"{flag} {given} has no images")
    return list(map(str, found))
