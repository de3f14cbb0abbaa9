"""How timm and transformers describe a ViT, and what they call its layers."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from plsc.checkpoint.files import Tensors
from plsc.convert.hub.names import Found, renaming
from plsc.convert.recognising import count, shape_of
from plsc.errors import UserError

_TIMM_HEADS = {"tiny": 3, "small": 6, "medium": 8, "base": 12, "large": 16, "huge": 16, "giant": 16}
TIMM_NAMES = re.compile(
    rf"(?:vit|deit3?)_({'|'.join(_TIMM_HEADS)})_patch\d+_(\d+|224_miil|(reg4_)?dinov2|clip_(quickgelu_)?\d+)"
)
_ACTIVATIONS = {
    "gelu": "gelu",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "gelu_new": "tanh_gelu",
    "gelu_pytorch_tanh": "tanh_gelu",
}

# These turn our names into timm's. The names of transformers also become timm's, before anything is read.
_TIMM_LAYERS = {
    "^patches": "patch_embed.proj",
    "^first_norm": "norm_pre",
    r"attention\.0": "norm1",
    r"attention\.1\.qkv": "attn.qkv",
    r"attention\.1\.project": "attn.proj",
    r"attention\.2": "ls1",
    r"perceptron\.0": "norm2",
    r"perceptron\.1": "mlp.fc1",
    r"perceptron\.3": "mlp.fc2",
    r"perceptron\.4": "ls2",
}
_TRANSFORMERS_AS_TIMM = {
    r"^embeddings\.": "",
    r"^patch_embeddings\.projection": "patch_embed.proj",
    "^position_embeddings": "pos_embed",
    "^register_tokens": "reg_token",
    r"^encoder\.layer": "blocks",
    r"^layernorm\.": "norm.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


def of_transformers(config: Mapping[str, Any], tensors: Tensors) -> Found:
    activation = config.get("hidden_act", "gelu")
    if activation not in _ACTIVATIONS:
        raise UserError(f"its hidden_act is {activation}, and our ViT has {', '.join(_ACTIVATIONS)}")
    rename = renaming(_TRANSFORMERS_AS_TIMM)
    tensors = {rename(name): values for name, values in tensors.items()}
    for name in [name for name in tensors if ".attn.query." in name]:
        parts = [tensors.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        tensors[name.replace("query", "qkv")] = np.concatenate(parts)
    return _found(
        tensors,
        config.get("image_size"),
        heads=config["num_attention_heads"],
        epsilon=config.get("layer_norm_eps", 1e-12 if config["model_type"] == "vit" else 1e-6),
        activation="swiglu" if config.get("use_swiglu_ffn") else _ACTIVATIONS[activation],
        antialias=config["model_type"] == "dinov2_with_registers",
    )


def of_timm(config: Mapping[str, Any], tensors: Tensors) -> Found:
    name = config["architecture"]
    own = config.get("model_args") or {}
    size = name.split("_")[1]
    has_swiglu = size == "giant" and "dinov2" in name
    pool = own.get("global_pool", config.get("global_pool", "token"))
    pools = pool == "avg" and "fc_norm.weight" in tensors
    if pool != "token" and not pools:
        raise UserError(f"its global_pool is {pool!r}, and our ViT has 'token', and 'avg' with an fc_norm")
    if pools:
        tensors = {key.replace("fc_norm.", "norm."): values for key, values in tensors.items()}
    if has_swiglu:
        activation = "swiglu"
    elif "quickgelu" in name:
        activation = "quick_gelu"
    else:
        activation = "gelu"
    return _found(
        tensors,
        own.get("img_size") or config.get("pretrained_cfg", config).get("input_size", [3])[1:],
        heads=own.get("num_heads", 24 if has_swiglu else _TIMM_HEADS[size]),
        epsilon=1e-5 if "clip" in name else 1e-6,
        activation=activation,
        antialias=True,
        mean_pool=pools,
    )


def _found(theirs: Tensors, image_size: Any, **arguments: Any) -> Found:
    """Describe a ViT whose tensors have timm's names. `arguments` are what the tensors do not show."""
    tensors = {re.sub(r"\.gamma$", ".weight", name): values for name, values in theirs.items()}
    width, _, patch, _ = shape_of(tensors, "patch_embed.proj.weight", 4)
    tensors.setdefault("patch_embed.proj.bias", np.zeros(width))  # CLIP has none.
    count_of_positions = shape_of(tensors, "pos_embed", 3)[1]
    grid = [side // patch for side in image_size] if isinstance(image_size, list) and image_size else [0, 0]
    if count_of_positions - math.prod(grid) not in (0, 1):
        grid = [math.isqrt(count_of_positions)] * 2
    positions, token = (tensors.pop(name).astype(np.float32) for name in ("pos_embed", "cls_token"))
    # The class token's own position, if it has one, is added to it here, since nothing comes between the two.
    own, positions = np.split(positions, [count_of_positions - math.prod(grid)], axis=1)
    registers = tensors.pop("reg_token", token[:, :0]).astype(np.float32)
    tensors["tokens"] = np.concatenate([token + own if own.size else token, registers], axis=1)
    tensors["positions"] = positions.reshape(*grid, width)
    arguments |= {
        "width": width,
        "depth": count(r"blocks\.(\d+)\.", tensors),
        "hidden": shape_of(tensors, "blocks.0.mlp.fc2.weight", 2)[1],
        "patch": patch,
        "grid": grid,
        "registers": registers.shape[1],
        "qkv_bias": "blocks.0.attn.qkv.bias" in tensors,
        "layer_scale": "blocks.0.ls1.weight" in tensors,
        "first_norm": "norm_pre.weight" in tensors,
    }
    return Found("ViT", width, arguments, tensors, renaming(_TIMM_LAYERS))
