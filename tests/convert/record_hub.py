"""Writes the files of `hub_cases.py`, with the features of timm and transformers.

pip install timm transformers && python -m tests.convert.record_hub
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import timm
import torch
import transformers

from tests.convert import hub_cases

PUBLISHED = (
    *("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50"),
    *("google/vit-base-patch16-224", "facebook/dinov2-small"),
)
RESNET = {"layers": [1, 2, 1, 1], "channels": [8, 8, 16, 16]}
VIT = {"embed_dim": 24, "depth": 2, "num_heads": 3, "img_size": 64}
OF_TIMM = {
    "resnet18": RESNET,
    "resnet26t": RESNET,
    "resnext50_32x4d": {**RESNET, "cardinality": 2, "base_width": 16},
    "vit_tiny_patch16_224": {"depth": 1, "img_size": [64, 32]},
    "vit_small_patch16_224": {**VIT, "global_pool": "avg"},
    "deit3_small_patch16_224": VIT,
    "vit_base_patch16_clip_quickgelu_224": VIT,
    "vit_giant_patch14_reg4_dinov2": {**VIT, "img_size": 70},
}
STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16, 32], "depths": [1, 2, 1]}
BLOCKS = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 8,
    "image_size": 48,
}
OF_TRANSFORMERS = {
    "ResNetModel": {**STAGES, "layer_type": "basic", "downsample_in_first_stage": True},
    "ResNetForImageClassification": {**STAGES, "downsample_in_bottleneck": True},
    "ViTModel": {**BLOCKS, "intermediate_size": 40, "qkv_bias": False, "hidden_act": "gelu_new"},
    "Dinov2ForImageClassification": {**BLOCKS, "use_swiglu_ffn": True},
    "Dinov2WithRegistersModel": {**BLOCKS, "num_register_tokens": 2},
}
PROCESSOR = {
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.3, 0.25],
    "size": {"height": 48, "width": 48},
}


def features(source, is_timm, size):
    """`size` is None for the model's own."""
    if is_timm:
        name = f"local-dir:{source}" if isinstance(source, Path) else f"hf_hub:{source}"
        model = timm.create_model(name, pretrained=True, num_classes=0)
        own = timm.data.resolve_model_data_config(model)
        mean = own["mean"]
        std = own["std"]
        own_size = own["input_size"][1:]
        if size and hasattr(model, "set_input_size"):
            model.set_input_size(img_size=size)
    else:
        model = transformers.AutoModel.from_pretrained(source)
        own, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
        side = own.get("crop_size", own["size"])
        mean = own["image_mean"]
        std = own["image_std"]
        own_size = (side, side) if isinstance(side, int) else (side["height"], side["width"])
    fed = (hub_cases.pixels(*(size or own_size)) / 255 - mean) / std
    images = torch.tensor(fed).permute(0, 3, 1, 2)
    model = model.double().eval()
    with torch.no_grad():
        if is_timm:
            return model(images).numpy()
        if model.config.model_type == "vit":
            return model(images, interpolate_pos_encoding=True).last_hidden_state[:, 0].numpy()
        return model(images).pooler_output.flatten(1).numpy()


def record(name, case, source, is_timm, stride=1):
    case["features"] = [
        [size, features(source, is_timm, size)[:, ::stride].round(6).tolist()] for size in (None, (42, 100))
    ]
    (hub_cases.FOLDER / f"{name}.json").write_text(json.dumps(case, separators=(",", ":")) + "\n")


def record_small(name, folder, is_timm):
    rows = []
    for key, values in safetensors.numpy.load_file(folder / "model.safetensors").items():
        reach = round((3 / values[0].size) ** 0.5, 3) if values.ndim in (2, 4) else 0.5
        bounds = (0.5, 1.5) if values.ndim == 1 and key.endswith(("weight", "var")) else (-reach, reach)
        rows.append([key, values.shape, values.dtype.name, *bounds])
    files = {"config.json": json.loads((folder / "config.json").read_text())}
    case = {"files": files | ({} if is_timm else {"preprocessor_config.json": PROCESSOR}), "tensors": rows}
    record(f"small_{name}", case, hub_cases.write(case, folder), is_timm)


def main():
    hub_cases.FOLDER.mkdir(exist_ok=True)
    for name, arguments in OF_TIMM.items():
        with tempfile.TemporaryDirectory() as folder:
            model = timm.create_model(name, num_classes=3, **arguments)
            size = np.broadcast_to(arguments.get("img_size", 64), 2).tolist()
            kept = {key: model.pretrained_cfg[key] for key in ("mean", "std", "interpolation", "classifier")}
            model.pretrained_cfg = {"architecture": name, **kept, "input_size": [3, *size], "num_classes": 3}
            timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
            record_small(name, Path(folder), True)
    for name, arguments in OF_TRANSFORMERS.items():
        with tempfile.TemporaryDirectory() as folder:
            kind = getattr(transformers, name)
            kind(kind.config_class(**arguments)).save_pretrained(folder)
            record_small(name, Path(folder), False)
    for name in PUBLISHED:
        short = name.split("/")[1]
        record(f"published_{short}", {"name": name}, name, name.startswith("timm"), hub_cases.STRIDE)


if __name__ == "__main__":
    main()
