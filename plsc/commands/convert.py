"""`plsc convert`."""

from collections.abc import Sequence

import plsc
from plsc.checkpoint.folder import newest_first
from plsc.commands.model_flags import add_input_flags, given_input
from plsc.commands.parser import command_parser, path
from plsc.convert import open_foreign
from plsc.errors import UserError
from plsc.settings.values import shown_size


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("convert")
    add = parser.add_argument
    add(
        "weights",
        type=path,
        metavar="WEIGHTS",
        help="A file, a folder, or a Hugging Face model as hf:OWNER/NAME.",
    )
    add(
        "--output_dir", type=path, required=True, metavar="RUN", help="The folder to write the checkpoint to."
    )
    add_input_flags(parser)
    flags = parser.parse_args(arguments)
    if newest_first(flags.output_dir):
        raise UserError(f"{flags.output_dir} already holds a run: choose another --output_dir")
    model = open_foreign(flags.weights, **given_input(flags))
    plsc.init("cpu")
    saved = model.save(flags.output_dir)
    architecture = model.architecture
    centers = "no centres"
    if model.ranks:
        centers = f"{model.num_classes:,} centres from {len(model.ranks)} rank(s)"
    print(
        f"Read {model.path} from {model.family} as {architecture.backbone}: "
        f"{shown_size(architecture.image_size)} {architecture.channel_order} pixels in, "
        f"{architecture.embedding_size} dimensions out, {centers}"
    )
    print(f"Its input: {model.preprocessing.describe()}")
    print(f"Wrote {saved}")
