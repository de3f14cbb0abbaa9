"""Chooses the reader for a config, and puts the model together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from plsc.backbones import Architecture
from plsc.checkpoint.files import Tensors
from plsc.convert.foreign import Foreign
from plsc.convert.hub import files, inputs, resnets, vits
from plsc.convert.hub.names import Found
from plsc.convert.parts import Part, Slot
from plsc.convert.torch_names import TORCH_ATTRIBUTES
from plsc.errors import UserError
from plsc.preprocessing import Preprocessing

Reader = Callable[[Mapping[str, Any], Tensors], Found]

_USUAL_SIZE = 224
_OF_TRANSFORMERS: dict[str, Reader] = {
    "resnet": resnets.of_transformers,
    "vit": vits.of_transformers,
    "dinov2": vits.of_transformers,
    "dinov2_with_registers": vits.of_transformers,
}
_OF_TIMM = {resnets.TIMM_NAMES: resnets.of_timm, vits.TIMM_NAMES: vits.of_timm}
# Arguments of timm's models that the tensors show, that we read, or that do not change the features.
_TIMM_ARGUMENTS = {
    "img_size",
    "dynamic_img_size",
    "patch_size",
    "embed_dim",
    "depth",
    "num_heads",
    "mlp_ratio",
    "init_values",
    "qkv_bias",
    "layers",
    "channels",
    "stem_width",
    "cardinality",
    "base_width",
    "in_chans",
    "num_classes",
    "global_pool",
    "drop_rate",
    "drop_path_rate",
}
# Classifiers, and what only pretraining uses.
_NOT_OF_THE_FEATURES = ("classifier.", "fc.", "head.", "pooler.", "embeddings.mask_token")


def has_hub_form(path: Path) -> bool:
    """Whether it is `hf:OWNER/NAME`, or weights with a config of timm's or transformers'."""
    if files.is_on_the_hub(path):
        return True
    file = (path if path.is_dir() else path.parent) / files.CONFIG
    if path.is_dir():
        has_weights = any(path.glob("*.safetensors")) or (path / "pytorch_model.bin").exists()
    else:
        has_weights = path.suffix.lower() == ".safetensors" and path.exists()
    if not (has_weights and file.is_file()):
        return False
    if b"color_space" in file.read_bytes():  # That is a config of CVLface's.
        return False
    config = files.read_json(file)
    if "architecture" in config:
        return bool(config.keys() & {"pretrained_cfg", "num_features"})
    return "transformers_version" in config or str(config.get("model_type")) in _OF_TRANSFORMERS


def open_hub_model(path: Path, given: Mapping[str, Any]) -> Foreign:
    is_remote = files.is_on_the_hub(path)
    local = files.download(path, weights=False) if is_remote else path
    folder = local if local.is_dir() else local.parent
    config = files.read_json(folder / files.CONFIG)
    family, read = _reader(config, path)  # It refuses an unknown model before the weights are downloaded.
    if is_remote:
        local = files.download(path, weights=True)
    read_input = inputs.input_of_timm if family == "timm" else inputs.input_of_processor
    known = read_input(folder, given)
    try:
        known = {"image_size": config.get("image_size", _USUAL_SIZE), **known, **given}
        if not known.keys() >= {"input_mean", "input_std"}:
            raise UserError(
                f"it has no {files.PROCESSOR} that gives its input's mean and deviation; give "
                "--preprocessing, or --input_mean and --input_std in pixels from 0 to 255"
            )
        found = read(config, _features_tensors(files.read_tensors(local), config))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (KeyError, TypeError, ValueError, IndexError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path}: its config and its tensors do not fit together: {problem}") from None
    architecture = Architecture(found.backbone, found.features, _USUAL_SIZE, backbone_args=found.arguments)
    model = Foreign(path, family, architecture, found.tensors, partial(_parts, found), rescale=found.rescale)
    model.take(replace(Preprocessing(), **known))
    return model


def _reader(config: Mapping[str, Any], path: Path) -> tuple[str, Reader]:
    name = str(config.get("architecture") or config.get("model_type") or "")
    if "architecture" in config:
        unsupported = (config.get("model_args") or {}).keys() - _TIMM_ARGUMENTS
        if unsupported:
            raise UserError(f"{path}: its model_args has {min(unsupported)}, which plsc does not support")
        for pattern, read in _OF_TIMM.items():
            if pattern.fullmatch(name):
                return "timm", read
    elif name in _OF_TRANSFORMERS:
        return "transformers", _OF_TRANSFORMERS[name]
    what = f"is a {name}" if name else f"has no {files.CONFIG} of timm's or transformers'"
    raise UserError(
        f"{path} {what}, and only ResNets, ViTs and DINOv2 are read in that form; export it to ONNX, and "
        "give that file"
    )


def _features_tensors(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """The backbone's tensors, under the names that they have in a model without a classifier."""
    inner = {name.removeprefix(f"{config.get('model_type')}."): values for name, values in tensors.items()}
    return {
        name: values
        for name, values in inner.items()
        if not name.startswith(_NOT_OF_THE_FEATURES) and not name.endswith("num_batches_tracked")
    }


def _parts(found: Found, slots: Sequence[Slot]) -> Iterator[Part]:
    for slot in slots:
        theirs = found.name_of(slot.key)
        names = {own: f"{theirs}.{TORCH_ATTRIBUTES.get(own, own)}".lstrip(".") for own in slot.shapes}
        yield Part(names, transposed=True)
