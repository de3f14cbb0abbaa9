"""Recognise whose weights a path holds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from plsc.convert.config_files import read_config_beside
from plsc.convert.foreign import Foreign
from plsc.convert.from_paddle import open_paddle, read_pdparams
from plsc.convert.from_torch import open_torch, read_weights, refuse_lfs_pointer
from plsc.convert.hub.opening import has_hub_form, open_hub_model
from plsc.convert.record import refuse_output_name
from plsc.errors import UserError
from plsc.importing import require_extra
from plsc.preprocessing import with_preset

_USUAL_NAMES = ("checkpoint_gpu_0.pt", "model.pt", "backbone.pth", "last.ckpt")
_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".pdparams")


def open_foreign(path: Path, **given: Any) -> Foreign:
    """A file, a folder that a trainer wrote, or `hf:OWNER/NAME`.

    `given` are those of `MODEL_SETTINGS` that the user has set, and `mirror`.
    """
    given = with_preset(given)
    if has_hub_form(path):
        refuse_output_name(given, path)
        return open_hub_model(path, given)
    path = _weights_in(path)
    if path.suffix.lower() == ".onnx":
        require_extra("onnx", "onnx", "onnxruntime")
        from plsc.convert.from_onnx import open_onnx

        return open_onnx(path, given)
    refuse_output_name(given, path)
    known = read_config_beside(path) | given
    if path.is_dir():
        model = open_paddle(path)
    else:
        saved = read_pdparams(path) if path.suffix.lower() == ".pdparams" else read_weights(path)
        model = open_torch(path, saved, "channel_order" in known)
    model.take(replace(model.preprocessing, **known))
    return model


def _weights_in(path: Path) -> Path:
    """A file, or a folder of arcface_paddle's."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if path.suffix == ".pdparam":
        return path.parent
    if path.is_dir():
        epochs = [each for each in path.iterdir() if each.name.isdecimal() and each.is_dir()]
        for folder in (path, *sorted(epochs, key=lambda each: -int(each.name))):
            if any(folder.glob("*.pdparam")):
                return folder
        path = _file_in(path)
    refuse_lfs_pointer(path)
    if path.suffix in (".pdiparams", ".pdmodel", ".json") and path.with_suffix(".pdiparams").exists():
        raise UserError(
            f"{path} is part of a Paddle Inference model, which can be run with --model, but not trained. "
            "Give the checkpoint that it was exported from, or convert it to ONNX with paddle2onnx"
        )
    return path


def _file_in(folder: Path) -> Path:
    for name in _USUAL_NAMES:
        if (folder / name).is_file():
            return folder / name
    found = sorted(each for each in folder.glob("[!.]*") if each.suffix.lower() in _SUFFIXES)
    if not found:
        found = sorted(folder.glob("[!.]*.pdiparams"))[:1]
    if not found:
        raise UserError(f"{folder} holds no checkpoint, and no {', '.join(_SUFFIXES)} or .pdparam file")
    if len(found) > 1:
        raise UserError(f"{folder} holds {found[0].name} and {found[1].name}: give the file itself")
    return found[0]
