"""What the configs of timm and of transformers' image processors say about a model's input.

A key that changes the input is followed or refused. If the user gives a flag for it, the key is not refused.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plsc.convert.hub.files import CONFIG, PROCESSOR, read_json
from plsc.errors import UserError
from plsc.preprocessing import FRAMING_SETTINGS
from plsc.settings import checked
from plsc.settings.values import sides

Fields = dict[str, Any]  # Fields of `Preprocessing`. Any value may be an `_Unfollowed`.

# The keys are timm's names and Pillow's numbers.
_FILTERS = {"bicubic": "bicubic", 3: "bicubic", "bilinear": "pillow_bilinear", 2: "pillow_bilinear"}
_FOLLOWED_SWITCHES = {
    "do_resize",
    "do_center_crop",
    "do_rescale",
    "do_normalize",
    "do_flip_channel_order",
    "do_convert_rgb",
    "do_reduce_labels",
}
# Old configs have one number for `size`. These processors take it for both sides, and others for the shorter.
_SQUARE_PROCESSORS = ("ViT", "DeiT", "Beit", "EfficientNet")
_TIMM_CROP_SHARE = 0.875
_CONVNEXT_STRETCHES_FROM = 384


class _Unfollowed(str):
    """Why a field cannot be read from the config."""


def input_beside(model_file: Path, given: Mapping[str, Any]) -> Fields:
    """From a config beside an ONNX model. On the hub, the config is above the folder `onnx`."""
    folders = [model_file.parent]
    if model_file.absolute().parent.name == "onnx":
        folders.append(model_file.absolute().parent.parent)
    for folder in folders:
        if (folder / PROCESSOR).is_file():
            return input_of_processor(folder, given)
        if (folder / CONFIG).is_file() and b'"pretrained_cfg"' in (folder / CONFIG).read_bytes():
            return input_of_timm(folder, given)
    return {}


def size_beside(model_file: Path) -> Any:
    """The `image_size` that such a config states, or None."""
    answered = dict.fromkeys(("input_mean", "input_std", "resize_filter", "resize_mode"))
    return input_beside(model_file, answered).get("image_size")


def input_of_timm(folder: Path, given: Mapping[str, Any]) -> Fields:
    config = read_json(folder / CONFIG)
    own = config.get("pretrained_cfg", config)
    fields: Fields = {f"input_{name}": _in_pixels(own[name], 255) for name in ("mean", "std") if name in own}
    fields["channel_order"] = "RGB"
    if "input_size" in own:
        fields["image_size"] = own["input_size"][1:]
    fields["resize_filter"] = _filter("interpolation", own.get("interpolation") or "bicubic")
    mode = own.get("crop_mode") or "center"
    modes = {"center": "crop", "squash": "stretch"}
    fields["resize_mode"] = modes.get(mode, _Unfollowed(f"its crop_mode is {mode}"))
    fields["crop_share"] = own.get("crop_pct") or _TIMM_CROP_SHARE
    fields["crop_rounding"] = "even"
    return _completed(folder / CONFIG, fields, given)


def input_of_processor(folder: Path, given: Mapping[str, Any]) -> Fields:
    """The fields that the folder's image processor sets. There are none if it has no such config."""
    if not (own := read_json(folder / PROCESSOR)):
        return {}
    kind = str(own.get("image_processor_type") or own.get("feature_extractor_type") or "")
    try:
        fields = _levels(own, kind) | _framing(own, kind)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{folder / PROCESSOR}: {problem}") from None
    fields["resize_filter"] = _filter("resample", own.get("resample", 2))
    switches = {name for name, value in own.items() if value and name.startswith(("do_", "keep_"))}
    for name in switches - _FOLLOWED_SWITCHES:
        fields["resize_mode"] = _Unfollowed(f"it has {name}")
    return _completed(folder / PROCESSOR, fields, given)


def _levels(own: Mapping[str, Any], kind: str) -> Fields:
    is_mobilevit = kind.startswith("MobileViT")  # It saves a mean and a deviation, and does not use them.
    is_bgr = own.get("do_flip_channel_order")
    fields: Fields = {"channel_order": "BGR" if is_bgr else "RGB"}
    normalises = own.get("do_normalize", True) and not is_mobilevit
    if normalises and (own.get("image_mean") is None or own.get("image_std") is None):
        lack = _Unfollowed("it has no image_mean and image_std")
        return fields | {"input_mean": lack, "input_std": lack}
    mean = _in_pixels(own["image_mean"] if normalises else 0, 1)
    std = _in_pixels(own["image_std"] if normalises else 1, 1)
    rescales = own.get("do_rescale", True)
    if rescales and own.get("rescale_offset"):
        mean = [each + 1 for each in mean]
    if own.get("include_top", kind.startswith("EfficientNet")):  # It divides by the deviation again.
        again = _in_pixels(own["image_std"], 1)
        std = [each * other for each, other in zip(std * 3, again * 3, strict=False)][:3]
    unit = 1 / own.get("rescale_factor", 1 / 255) if rescales else 1
    order = -1 if is_bgr else 1
    return fields | {
        "input_mean": _in_pixels(mean[::order], unit),
        "input_std": _in_pixels(std[::order], unit),
    }


def _framing(own: Mapping[str, Any], kind: str) -> Fields:
    size = own.get("size") if own.get("do_resize", True) else None
    crop = own.get("crop_size") if own.get("do_center_crop", True) else None
    crop_share = own.get("crop_pct")
    if isinstance(size, int) and (crop or crop_share) and not kind.startswith(_SQUARE_PROCESSORS):
        size = {"shortest_edge": size}
    shorter = size.get("shortest_edge") if isinstance(size, dict) else None
    if isinstance(size, dict):
        size = {name: value for name, value in size.items() if value}
    has_other_keys = isinstance(size, dict) and size.keys() - {"shortest_edge", "height", "width"}
    if kind.startswith("Levit") or has_other_keys:
        return {"resize_mode": _Unfollowed(f"its size is {own.get('size')} for a {kind or 'processor'}")}
    if not size:
        if not crop:
            return {}
        return {"resize_mode": _Unfollowed("it crops without resizing"), "image_size": _sides(crop)}
    if not crop and crop_share and shorter:  # ConvNeXt's processor, which the ResNets have too
        if shorter < _CONVNEXT_STRETCHES_FROM:
            return {"image_size": shorter, "resize_mode": "crop", "crop_share": crop_share}
        return {"image_size": shorter}
    if not crop:
        mode = _Unfollowed("it keeps each image's shape") if shorter else "stretch"
        return {"image_size": shorter or _sides(size), "resize_mode": mode}
    stated = [shorter, shorter] if shorter else _sides(size)
    resized = [int(side / (crop_share or 1)) for side in stated]
    shares = {side / whole for side, whole in zip(_sides(crop), resized, strict=True)}
    if len(shares) > 1 or max(shares) > 1:
        return {
            "image_size": _sides(crop),
            "resize_mode": _Unfollowed("its crop_size has another shape than its size"),
        }
    return {
        "image_size": _sides(crop),
        "resize_mode": "crop" if shorter else "stretch",
        "crop_share": shares.pop(),
    }


def _sides(size: Any) -> list[int]:
    if isinstance(size, dict):
        return [size["height"], size["width"]]
    return list(size) if isinstance(size, list) else [size, size]


def _filter(key: str, value: Any) -> str:
    return _FILTERS.get(value) or _Unfollowed(f"its {key} is {value}")


def _in_pixels(values: Any, unit: float) -> list[float]:
    return [round(each * unit, 6) for each in (values if isinstance(values, list) else [values])]


def _completed(file: Path, fields: Fields, given: Mapping[str, Any]) -> Fields:
    """The fields that the user has not given."""
    size = given.get("image_size")
    # The libraries crop squares. Another shape is for images of that shape, such as people.
    is_oblong = size and len(set(sides(size))) > 1
    if given.get("resize_mode") == "stretch" or (is_oblong and "resize_mode" not in given):
        fields = {name: value for name, value in fields.items() if name not in FRAMING_SETTINGS}
    fields = {name: value for name, value in fields.items() if name not in given}
    for name, value in fields.items():
        if isinstance(value, _Unfollowed):
            if name.startswith("input"):
                flag = "--preprocessing, or --input_mean and --input_std"
            else:
                flag = f"--{name}"
            raise UserError(f"{file}: {value}, which plsc cannot follow; give {flag}")
    try:
        return {name: checked(name, value) for name, value in fields.items()}
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
