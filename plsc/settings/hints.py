"""From a name that is no setting to what was meant."""

import difflib
from collections.abc import Sequence

_MARGINS = "margin2 (ArcFace's added angle), margin3 (CosFace's) or margin1 (SphereFace's)"
_RANKS = "python -m paddle.distributed.launch --gpus 0,1 tools/train.py"

# What arcface_torch and others call a setting, where spelling alone would not find it or would mislead.
_MEANT = {
    _MARGINS: "m margin margins margin_list",
    "train_num, with its unit, as in --train_num '20 epochs'": "epoch epochs num_epoch num_epochs max_epochs",
    "train_num, with its unit, as in --train_num '1000 steps'": "steps iters iterations max_steps max_iter",
    "warmup_num, with its unit, as in --warmup_num '2 epochs'": (
        "warmup warmup_epoch warmup_epochs warmup_steps"
    ),
    "accumulate_steps": "gradient_acc",
    "backbone": "network arch model",
    "backbone_grad_clip": "grad_clip clip_grad max_norm",
    "batch_size": "batch bs",
    "data_dir": "rec data data_root data_path",
    "decay_boundaries": "milestones lr_steps decay_epoch",
    "image_size": "size input_size img_size",
    "log_interval_step": "frequent",
    "loss": "head",
    "lr": "learning_rate base_lr",
    "output": "output_dir save_dir",
    "pretrained": "weights pretrained_model finetune init",
    "random_mirror": "mirror flip",
    "sample_ratio": "sample_rate",
    "scale": "s",
    "weight_decay": "wd",
    _RANKS: "gpu gpus devices nproc_per_node",
}
_OTHER_NAMES = {name: meant for meant, names in _MEANT.items() for name in names.split()}


def hint(name: str, known: Sequence[str]) -> str:
    spelling = name.lower().strip("-").replace("-", "_").removeprefix("config.")
    nearest = difflib.get_close_matches(spelling, [*known, *_OTHER_NAMES], n=1, cutoff=0.7)
    if not nearest:
        return "plsc train --help lists them"
    return f"did you mean {_OTHER_NAMES.get(nearest[0], nearest[0])}?"
