"""`plsc export`."""

import sys
from collections.abc import Sequence

import plsc
from plsc.commands.model_flags import add_checkpoint_flags, checked_checkpoint, say_which
from plsc.commands.parser import command_parser, path
from plsc.convert.record import Record


def main(arguments: Sequence[str]) -> int:
    parser = command_parser("export", "The exported model is checked against the checkpoint.")
    add_checkpoint_flags(parser)
    parser.add_argument(
        "--export_type",
        type=str.lower,
        choices=("paddle", "onnx", "arcface_torch"),
        default="paddle",
        help="The format. Default: paddle.",
    )
    parser.add_argument(
        "--output_dir", type=path, required=True, metavar="DIR", help="The folder to write the model to."
    )
    flags = parser.parse_args(arguments)
    checkpoint = checked_checkpoint(flags)
    # A GPU's TF32 arithmetic alone would exceed the tolerance.
    plsc.init("cpu")
    from plsc.export import TOLERANCE, ParityError, export_checkpoint

    try:
        export = export_checkpoint(checkpoint, flags.export_type, flags.output_dir, flags.backbone)
    except ParityError as error:
        print(f"plsc export: {error}", file=sys.stderr)
        return 1
    found = ", ".join(f"{difference:.1e} at batch {size}" for size, difference in export.differences.items())
    print(f"Largest difference from {checkpoint.path} in a normalised embedding:")
    print(f"  {found}; within the tolerance of {TOLERANCE:.0e}")
    for file in export.files:
        print(f"Wrote {file}")
    fed = Record.of(checkpoint).fed
    print(f"The model takes {fed.describe()}")
    say_which(checkpoint)
    return 0
