"""Recognise whose weights a path holds."""

from pathlib import Path

from plsc.convert.foreign import Foreign
from plsc.convert.from_paddle import open_paddle
from plsc.convert.from_torch import open_torch
from plsc.errors import UserError
from plsc.importing import require_extra

_USUAL_NAMES = ("checkpoint_gpu_0.pt", "model.pt", "backbone.pth", "last.ckpt")
_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".onnx")


def open_foreign(path: Path) -> Foreign:
    """A file, or a folder that a trainer wrote."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if path.suffix == ".pdparam":
        return open_paddle(path.parent)
    if path.is_dir():
        epochs = [each for each in path.iterdir() if each.name.isdecimal() and each.is_dir()]
        for folder in (path, *sorted(epochs, key=lambda each: -int(each.name))):
            if any(folder.glob("*.pdparam")):
                return open_paddle(folder)
        path = _file_in(path)
    with open(path, "rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UserError(f"{path} is a pointer of Git LFS, and not the weights: run `git lfs pull`")
    if path.suffix.lower() != ".onnx":
        return open_torch(path)
    require_extra("onnx", "onnx", "onnxruntime")
    from plsc.convert.from_onnx import open_onnx

    return open_onnx(path)


def _file_in(folder: Path) -> Path:
    found = [folder / name for name in _USUAL_NAMES if (folder / name).is_file()][:1]
    found = found or sorted(each for each in folder.glob("[!.]*") if each.suffix.lower() in _SUFFIXES)
    if not found:
        raise UserError(f"{folder} holds no checkpoint, and no {', '.join(_SUFFIXES)} or .pdparam file")
    if len(found) > 1:
        raise UserError(f"{folder} holds {found[0].name} and {found[1].name}: give the file itself")
    return found[0]
