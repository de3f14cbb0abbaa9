"""`plsc gallery`."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from plsc.commands.inference import image_paths
from plsc.commands.model_flags import (
    add_hint_flags,
    add_model_flags,
    hints_of,
    landmarks_of,
    open_model,
    say_which,
)
from plsc.commands.output_files import check_writable
from plsc.commands.parser import Parser, add_action, add_setting, command_parser, path
from plsc.data import ImageFiles, ImageSource, open_dataset
from plsc.data.hints import Use
from plsc.data.images.decoding import IMAGE_SUFFIXES
from plsc.data.landmarks import Landmarks
from plsc.distributed import job
from plsc.drafts import locked
from plsc.errors import UserError
from plsc.evaluation import embed_all
from plsc.search.compatibility import alignment_of
from plsc.search.gallery import Gallery
from plsc.search.gallery_file import read_gallery, write_gallery
from plsc.search.rows import Rows


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("gallery")
    actions = parser.add_subparsers(dest="action", required=True, parser_class=Parser)
    add = add_action(actions, "add", "Enrol images. The gallery is created if it does not exist.")
    remove = add_action(actions, "remove", "Remove identities with all their embeddings.")
    listing = add_action(actions, "list", "Print the name of each identity on its own line.")
    for action in (add, remove, listing):
        action.add_argument(
            "--gallery", type=path, required=True, metavar="GALLERY.npz", help="The gallery file."
        )
        add_gallery_flags(action, enrols=action is add)
    add_model_flags(add)
    add.add_argument(
        "--image_path",
        type=path,
        required=True,
        metavar="PATH",
        help="A folder with one subfolder for each identity, any other labelled dataset, or one image.",
    )
    add.add_argument("--identity", metavar="NAME", help="Enrol all images of --image_path under this name.")
    remove.add_argument(
        "--identity",
        action="append",
        required=True,
        metavar="NAME",
        help="The identity to remove. The flag may be repeated.",
    )
    flags = parser.parse_args(arguments)
    if flags.action == "add":
        _add(flags)
    elif flags.action == "remove":
        _remove(flags)
    else:
        _list(flags)


def add_gallery_flags(parser: argparse.ArgumentParser, enrols: bool = True) -> None:
    if enrols:
        add_hint_flags(parser)
        add_setting(parser, "label_file", help="The list that labels the images of the gallery's folder.")
    else:
        add_setting(parser, "class_depth")
    meaning = "Accept a .npz file whose model or alignment is not recorded and cannot be verified."
    parser.add_argument("--trust_gallery", action="store_true", help=meaning)


def enrol_folder(
    gallery: Gallery,
    given: Path,
    flags: argparse.Namespace,
    landmarks: Landmarks | None,
    identity: str | None = None,
) -> Rows:
    model = gallery.model
    if identity or given.name.lower().endswith(IMAGE_SUFFIXES):
        paths = image_paths("the gallery", given)
        names = [normalize("NFC", identity or given.stem)] * len(paths)
        files: ImageSource = ImageFiles.of(paths)
    else:
        names, paths, files = _labelled_images(given, flags)
    images = model.options(landmarks=landmarks).seen(files, model.embedder)
    rows = Rows(names, paths, embed_all(model.embedder, gallery.fit(images), model.options(progress=True)))
    gallery.add_rows(rows, alignment_of(images, model.embedder.image_size))
    return rows


def _labelled_images(given: Path, flags: argparse.Namespace) -> tuple[list[str], list[str], ImageSource]:
    """Each image's identity and its path, which starts as `given` does, and the images."""
    if not given.exists():
        raise UserError(f"{given} does not exist")
    dataset = open_dataset(given, flags.label_file, hints=replace(hints_of(flags), use=Use.GALLERY))
    names = [dataset.class_names[label] for label in dataset.labels.tolist()]
    images = dataset.images
    if not images.are_files:
        return names, [""] * len(names), images
    root = given if given.is_dir() else given.parent
    paths = (os.path.relpath(images.path(index), root) for index in range(len(images)))
    return names, [os.path.normpath(root / path) for path in paths], images


def _add(flags: argparse.Namespace) -> None:
    check_writable(flags.gallery, ".npz")
    landmarks = landmarks_of(flags)
    model = open_model(flags)
    gallery = Gallery.load(
        flags.gallery, model, missing_ok=True, class_depth=flags.class_depth, trust=flags.trust_gallery
    )
    rows = enrol_folder(gallery, flags.image_path, flags, landmarks, flags.identity)
    if job.rank() == 0:
        gallery.save(flags.gallery)
        total = len(gallery.identities)
        print(
            f"Added {len(rows):,} image(s) of {len(rows.ends):,} identities; "
            f"{flags.gallery} now has {total:,}"
        )
        say_which(model)


def _remove(flags: argparse.Namespace) -> None:
    names = [normalize("NFC", name) for name in flags.identity]
    with locked(flags.gallery):
        rows, origin, _ = read_gallery(flags.gallery, flags.class_depth)
        if absent := sorted(set(names).difference(rows.names)):
            raise UserError(f"{flags.gallery} has no identity {absent[0]!r}")
        kept = rows.without(*names)
        write_gallery(flags.gallery, [kept], origin)
    print(
        f"Removed {len(rows) - len(kept):,} image(s); {flags.gallery} now has {len(kept.ends):,} identities"
    )


def _list(flags: argparse.Namespace) -> None:
    for name in read_gallery(flags.gallery, flags.class_depth).rows.names:
        print(name if name.isprintable() else ascii(name))
