"""The files of a model on the Hugging Face hub, or of a folder like it: configs and safetensors alone."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from plsc.checkpoint.files import Tensors
from plsc.convert.from_torch import read_weights, refuse_lfs_pointer
from plsc.declarations import checked
from plsc.declarations.values import image_size_of
from plsc.errors import UserError
from plsc.importing import require_extra

PREFIX, CONFIG, PROCESSOR = "hf:", "config.json", "preprocessor_config.json"
_WEIGHTS, _SHARDS = "model.safetensors", "model-*-of-*.safetensors"
# By timm's names and Pillow's numbers.
_FILTERS = {"bicubic": "bicubic", 3: "bicubic", "bilinear": "pillow_bilinear", 2: "pillow_bilinear"}


def is_on_the_hub(path: Path) -> bool:
    return str(path).startswith(PREFIX)


class _Bar(tqdm):
    """It shows only on a terminal."""

    def __init__(self, *arguments: Any, name: str = "", **keywords: Any) -> None:
        keywords.update(disable=None, leave=False)
        super().__init__(*arguments, **keywords)


def download(path: Path, weights: bool) -> Path:
    """The folder in the hub's cache that holds the configs of `hf:OWNER/NAME`, and the weights if asked."""
    require_extra("hub", "huggingface_hub")
    from huggingface_hub import errors, snapshot_download

    name, _, revision = path.as_posix().removeprefix(PREFIX).partition("@")
    logging.getLogger("httpx").setLevel(logging.WARNING)  # Paddle has the root logger print INFO.
    try:
        wanted = [CONFIG, PROCESSOR, *([_WEIGHTS, _SHARDS] if weights else [])]
        return Path(
            snapshot_download(name, revision=revision or None, allow_patterns=wanted, tqdm_class=_Bar)
        )
    except errors.HFValidationError:
        raise UserError(f"{path} is not a valid model name: write it as hf:OWNER/NAME") from None
    except Exception as error:  # Those of the HTTP library come through as they are.
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise UserError(
                f"{path}: the hub has no such model, or none that you may read (status {status}); check the "
                "name, and run `hf auth login` for a private or gated one"
            ) from None
        words = " ".join(str(cause).split())
        raise UserError(f"{path} is not in the cache, and cannot be downloaded: {words:.200}") from None


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} is not a model's config: it holds a {type(content).__name__}")
    return content


def read_tensors(path: Path) -> Tensors:
    """Those of a safetensors file, or of a folder's."""
    files = [path] if path.is_file() else [*path.glob(_WEIGHTS)] or sorted(path.glob(_SHARDS))
    if not files:
        raise UserError(f"it has no {_WEIGHTS}, and no other form of its weights is read")
    for file in files:
        refuse_lfs_pointer(file)
    return {name: values for file in files for name, values in read_weights(file).items()}


def input_of_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of `Preprocessing`."""
    own = config.get("pretrained_cfg", config)
    size = {"image_size": own["input_size"][1:]} if "input_size" in own else {}
    levels = {f"input_{name}": _in_pixels(own[name], 255) for name in ("mean", "std") if name in own}
    return _checked({**size, **levels, "resize_filter": _FILTERS.get(own.get("interpolation"), "bicubic")})


def input_of_processor(folder: Path) -> dict[str, Any]:
    """Fields of `Preprocessing`, from the config of transformers' image processor, if the folder has one."""
    if not (own := read_json(folder / PROCESSOR)):
        return {}
    try:
        unit = 1 / own.get("rescale_factor", 1 / 255) if own.get("do_rescale", True) else 1
        levels = (own["image_mean"], own["image_std"]) if own.get("do_normalize", True) else (0, 1)
        fields: dict[str, Any] = {
            name: _in_pixels(values, unit)
            for name, values in zip(("input_mean", "input_std"), levels, strict=True)
        }
        size = own.get("crop_size") if own.get("do_center_crop") else own.get("size")
        if isinstance(size, dict):
            size = size.get("shortest_edge") or image_size_of((size["height"], size["width"]))
        fields |= {"image_size": size} if size else {}
        return _checked({**fields, "resize_filter": _FILTERS.get(own.get("resample", 2), "bicubic")})
    except (KeyError, TypeError, ValueError, ZeroDivisionError, UserError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{folder / PROCESSOR}: {problem}") from None


def _in_pixels(values: Any, unit: float) -> list[float]:
    return [round(each * unit, 6) for each in (values if isinstance(values, list) else [values])]


def _checked(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: checked(name, value) for name, value in fields.items()}
