"""Embed an image or a folder of images, or compare two images."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from plsc.commands.model_flags import add_model_flags, open_model
from plsc.commands.output_files import check_writable, replacing
from plsc.commands.parser import Parser, path
from plsc.data import ImageFiles, find_images
from plsc.errors import UserError


def main(arguments: Sequence[str]) -> None:
    flags = _parse(arguments)
    paths = _image_paths(flags)
    if flags.output:
        check_writable(flags.output, ".npz")
    model = open_model(flags)
    from plsc.distributed import job
    from plsc.evaluation import Options, embed_all

    options = Options(model.mirror, flags.batch_size, progress=True)
    embeddings = embed_all(model.embedder, ImageFiles.of(paths), options)
    if job.rank() > 0:
        return
    if flags.output:
        with replacing(flags.output) as scratch, open(scratch, "wb") as file:
            np.savez(file, paths=np.array(list(map(os.fspath, paths))), embeddings=embeddings)
        mirrored = ", mirror images added" if model.mirror else ""
        print(f"Wrote {flags.output}: {len(paths)} x {embeddings.shape[1]} normalised embeddings{mirrored}")
    if flags.compare:
        print(f"cosine similarity {embeddings[0] @ embeddings[1]:.6f}")
    elif not flags.output:
        print(" ".join(f"{value:.7f}" for value in embeddings[0]))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("plsc inference", __doc__)
    add_model_flags(parser)
    parser.add_argument("--image_path", type=path, required=True, metavar="FILE_OR_FOLDER")
    parser.add_argument("--output", type=path, metavar="OUT.npz", help="arrays `paths` and `embeddings`")
    parser.add_argument("--compare", type=path, metavar="FILE", help="print its similarity to --image_path")
    return parser.parse_args(arguments)


def _image_paths(flags: argparse.Namespace) -> list[Path]:
    given = [flags.image_path, flags.compare] if flags.compare else [flags.image_path]
    for image in given:
        if not image.exists():
            raise UserError(f"{image} does not exist")
        if flags.compare and image.is_dir():
            raise UserError(f"{image} is a folder, but --compare takes two image files")
    if not flags.image_path.is_dir():
        return given
    if not flags.output:
        raise UserError(f"--image_path {flags.image_path} is a folder: give --output OUT.npz")
    if not (found := find_images(flags.image_path)):
        raise UserError(f"--image_path {flags.image_path} has no images")
    return found
