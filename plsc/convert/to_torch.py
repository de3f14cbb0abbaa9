"""Export to PyTorch: a checkpoint's backbone as a state dict for arcface_torch."""

import re
from pathlib import Path

import numpy as np

from plsc.backbones import Architecture
from plsc.checkpoint.files import Tensors
from plsc.convert.parts import EPSILON, slots_of
from plsc.convert.torch_files import write_state_dict
from plsc.convert.torch_names import arcface_torch_parts
from plsc.errors import UserError
from plsc.preprocessing import MIDDLE_GREY

_THEIR_NETWORKS = re.compile(r"FresResNet(18|34|50|100|200|2060)|mbf|mbf_large|ViT_\w+")


def write_arcface_torch(architecture: Architecture, weights: Tensors, file: Path) -> None:
    if not _THEIR_NETWORKS.fullmatch(architecture.backbone) or architecture.image_size != 112:
        raise UserError(
            f"arcface_torch has no network like {architecture.backbone} at image_size "
            f"{architecture.image_size}. "
            "It has FresResNet18, 34, 50, 100, 200 and 2060, mbf, mbf_large and the ViTs, all at 112"
        )
    if architecture.input_mean != (MIDDLE_GREY,):
        raise UserError(
            f"arcface_torch subtracts {MIDDLE_GREY} from every pixel, and this model has another input_mean"
        )
    write_state_dict(file, state_dict_of(architecture, weights))


def state_dict_of(architecture: Architecture, weights: Tensors) -> Tensors:
    slots = slots_of(architecture)
    tensors = {}
    first = next(slot for slot in slots if slot.kind == "conv")
    for slot, part in zip(slots, arcface_torch_parts(slots), strict=True):
        for attribute, name in part.names.items():
            absent = np.zeros(architecture.embedding_size)  # the last linear layer's bias
            values = weights.get(slot.key_of(attribute), absent)
            if attribute == "_variance":
                values = values - (part.epsilon - EPSILON)
                tensors[name.replace("running_var", "num_batches_tracked")] = np.zeros((), np.int64)
            elif slot is first and attribute == "weight":
                values = values * (MIDDLE_GREY / np.array(architecture.input_std))[:, None, None]
                if architecture.channel_order == "BGR":
                    values = values[:, ::-1]
            tensors[name] = (values.T if slot.kind == "linear" else values).astype(np.float32)
    if "pos_embed" in tensors:
        tensors["mask_token"] = np.zeros_like(tensors["pos_embed"][:, :1])
    return tensors
