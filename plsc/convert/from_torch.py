"""arcface_torch's and AdaFace's state dicts and training checkpoints."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from plsc.checkpoint.files import Tensors, parse_tensors
from plsc.convert import torch_names
from plsc.convert.foreign import Foreign, RankCenters, in_rank_order
from plsc.convert.torch_files import StoredTensor, read_torch
from plsc.errors import UserError

_CONTAINERS = ("state_dict_backbone", "state_dict", "model_state_dict", "model", "backbone")
# Names that only one family has, behind whatever the wrappers of training put before them.
_FAMILIES = {
    "AdaFace": re.compile(r"(.*?)body\.\d+\.res_layer\."),
    "arcface_torch": re.compile(r"(.*?)(layer\d\.\d+\.prelu\.|blocks\.\d+\.attn\.|conv_sep\.layers\.)"),
}
# Only training uses these tensors.
_OF_NO_USE = re.compile(r"(.*\.)?(num_batches_tracked|mask_token)|head\.(t|batch_mean|batch_std)")
_CENTER_FILES = (
    r"checkpoint_gpu_(\d+)\.pt",
    r"softmax_fc_gpu_(\d+)\.pt",
    r"rank[_:](\d+)_softmax_weight\.pt",
)


def open_torch(path: Path, saved: Any, knows_channel_order: bool) -> Foreign:
    try:
        everything = _state_dict(saved)
        kernel = everything.pop("head.kernel", None)
        family, tensors = _without_prefix(everything)
        if family == "AdaFace":
            has_cvlface_names = any(name.split(".body.")[0].endswith("net") for name in everything)
            if has_cvlface_names and not knows_channel_order:
                raise UserError(
                    "it has CVLface's names, and no model.yaml or config.json beside it says whether it "
                    "takes RGB or BGR; give --channel_order"
                )
            architecture = replace(torch_names.recognise_adaface(tensors), channel_order="BGR")
            parts = torch_names.adaface_parts
        else:
            architecture = torch_names.recognise_arcface_torch(tensors)
            parts = torch_names.arcface_torch_parts
        if architecture.backbone == "MobileFaceNet":
            raise UserError("the network is unknown: it is an mbf of scale 1")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if kernel is not None:
        ranks = [RankCenters(kernel.T.shape, kernel.transpose)]
    elif family == "arcface_torch":
        ranks = _centers_beside(path, saved, everything)
    else:
        ranks = []
    if path.suffix == ".pdparams":
        family = "PLSC 2.4"
    return Foreign(path, family, architecture, tensors, parts, ranks)


def refuse_lfs_pointer(path: Path) -> None:
    with open(path, "rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UserError(f"{path} is a pointer of Git LFS, and not the weights: run `git lfs pull`")


def read_weights(path: Path) -> Any:
    if path.suffix.lower() != ".safetensors":
        return read_torch(path)
    try:
        return parse_tensors(path.read_bytes())
    except (SafetensorError, KeyError) as error:
        raise UserError(f"{path} is not a safetensors file, or it is damaged ({error})") from None


def _state_dicts(saved: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Each dict of tensors in the file, with the keys that lead to it."""
    entries = {str(name): value for name, value in saved.items()} if isinstance(saved, dict) else {}
    held = {name: value for name, value in entries.items() if isinstance(value, StoredTensor | np.ndarray)}
    if held:
        yield keys, held
    if len(keys) < 3:
        for name, value in entries.items():
            yield from _state_dicts(value, (*keys, name))


def _state_dict(saved: Any) -> Tensors:
    """The state dict that holds a network.

    If there are several, such as a model and its running average, the one under a usual key is taken.
    """
    found = dict(_state_dicts(saved))
    if not found:
        raise UserError("it holds no state dict; of a whole pickled model, save model.state_dict() instead")
    networks = [keys for keys, held in found.items() if any(map(_family_of, held))]
    networks = [keys for keys in networks if set(keys) <= set(_CONTAINERS)] or networks
    if len(networks) > 1:
        names = " and ".join(repr(".".join(keys)) for keys in networks)
        raise UserError(f"it holds several networks, under {names}; save the one that you want by itself")
    held = found[networks[0]] if networks else max(found.values(), key=len)
    return {
        name: value.read() if isinstance(value, StoredTensor) else value
        for name, value in held.items()
        if not _OF_NO_USE.fullmatch(name)
    }


def _family_of(name: str) -> str | None:
    return next((family for family, pattern in _FAMILIES.items() if pattern.match(name)), None)


def _without_prefix(tensors: Tensors) -> tuple[str, Tensors]:
    for family, pattern in _FAMILIES.items():
        prefixes = Counter(match[1] for match in map(pattern.match, tensors) if match)
        if prefixes:
            ((prefix, _),) = prefixes.most_common(1)
            inner = {name.removeprefix(prefix): values for name, values in tensors.items()}
            if len(inner) < len(tensors):
                raise UserError(f"it holds two networks, with and without {prefix!r} before their names")
            return family, inner
    raise UserError(
        f"the network is unknown: {', '.join(list(tensors)[:3])} are not names of arcface_torch's or "
        "AdaFace's; any other network can be given as an ONNX file"
    )


def _centers_beside(path: Path, saved: Any, backbone: Tensors) -> list[RankCenters]:
    """Each rank wrote its own file into the run's folder."""
    for pattern in _CENTER_FILES:
        files = {
            int(match[1]): file
            for file in path.parent.iterdir()
            if (match := re.fullmatch(pattern, file.name))
        }
        if not files:
            continue
        if path in files.values() or ("state_dict_softmax_fc" not in saved and _fits(files, backbone)):
            return [_rank_centers(file, read_torch(file)) for file in in_rank_order(files)]
    return [_rank_centers(path, saved)] if "state_dict_softmax_fc" in saved else []


def _fits(files: dict[int, Path], backbone: Tensors) -> bool:
    """False if the files hold another backbone, and so the centres of another run or epoch."""
    saved = read_torch(files[min(files)])
    if not isinstance(saved, dict) or "state_dict_backbone" not in saved:
        return True
    own = next(iter(backbone.values()))
    theirs = next(iter(_state_dict(saved).values()))
    return np.array_equal(own, theirs)


def _rank_centers(file: Path, saved: Any) -> RankCenters:
    for key in ("state_dict_softmax_fc", "weight"):
        if isinstance(saved, dict):
            saved = saved.get(key, saved)
    if not isinstance(saved, StoredTensor):
        raise UserError(f"{file}: the centres' tensor `weight` is missing")
    return RankCenters(tuple(saved.shape), saved.read)
