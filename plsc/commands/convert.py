"""Turn arcface_torch's, AdaFace's or arcface_paddle's weights, also in ONNX, into a checkpoint."""

from collections.abc import Sequence
from dataclasses import replace

import plsc
from plsc.checkpoint.folder import newest_first
from plsc.commands.parser import Parser, path, typed
from plsc.convert import open_foreign
from plsc.errors import UserError
from plsc.options.values import Deviations, ImageSize, Levels, shown_size


def main(arguments: Sequence[str]) -> None:
    parser = Parser("plsc convert", __doc__)
    add = parser.add_argument
    add("weights", type=path, metavar="WEIGHTS", help="a file, or the folder that the trainer wrote")
    add("--output_dir", type=path, required=True, metavar="RUN")
    add(
        "--image_size",
        type=typed(ImageSize),
        help="if the model was trained on another than the weights suggest",
    )
    add(
        "--input_mean",
        type=typed(Levels),
        help="if the model takes (pixel - mean) / std with other than 127.5",
    )
    add("--input_std", type=typed(Deviations), help="likewise")
    add(
        "--channel_order",
        type=str.upper,
        choices=("RGB", "BGR"),
        help="default: BGR for AdaFace, and else RGB",
    )
    flags = parser.parse_args(arguments)
    if newest_first(flags.output_dir):
        raise UserError(f"{flags.output_dir} already holds a run: choose another --output_dir")
    model = open_foreign(flags.weights)
    if flags.channel_order:
        model.is_bgr = flags.channel_order == "BGR"
    given = {
        name: value for name in ("image_size", "input_mean", "input_std") if (value := getattr(flags, name))
    }
    model.architecture = replace(model.architecture, **given)
    is_bgr = model.is_bgr
    if is_bgr and len(model.architecture.input_mean + model.architecture.input_std) > 2:
        # Each channel's level stays with its channel, so the convolution is not turned round.
        model.architecture, model.is_bgr = replace(model.architecture, channel_order="BGR"), False
    plsc.init("cpu")
    saved, architecture = model.save(flags.output_dir), model.architecture
    centers = (
        f"{model.num_classes:,} centres from {len(model.ranks)} rank(s)" if model.ranks else "no centres"
    )
    print(
        f"{model.path} is {model.family}'s {architecture.backbone}: {shown_size(architecture.image_size)} "
        f"{'BGR' if is_bgr else 'RGB'} pixels in, {architecture.embedding_size} dimensions "
        f"out, {centers}"
    )
    print(f"Wrote {saved}")
