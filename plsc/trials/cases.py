"""The scenarios that a check runs, by name."""

from typing import Any

from plsc import device
from plsc.step.loss_scaling import LossScaling
from plsc.trials.scenario import Scenario

# A few roundings to bfloat16's 8 bits.
LOW_PRECISION_TOLERANCE = 0.03


def scenarios(kernels: str) -> dict[str, Scenario]:
    """The margins, updates and optimizers, in float32."""

    def head(**options: Any) -> dict[str, Any]:
        return {"kernels": kernels, **options}

    scaled = LossScaling(1024, 4096, incr_every_n_steps=2)
    gentle = head(loss="CosFace", scale=8)
    return {
        "arcface": Scenario(head()),
        "cosface, every class": Scenario(head(loss="CosFace", sample_ratio=1.0)),
        "sphereface, sampled update": Scenario(head(loss="SphereFace", center_update="sampled")),
        "combined margin, dense": Scenario(
            head(margin1=1.2, margin2=0.9, margin3=0.2, scale=30, center_update="dense")
        ),
        "sparse_momentum": Scenario(
            head(center_update="sparse_momentum"), optimizer="nesterov", poisoned=(1,)
        ),
        "sparse_momentum, accumulated and clipped": Scenario(
            head(center_update="sparse_momentum"),
            {"accumulate_steps": 2, "grad_norm_clip": 2.0, "decoupled_decay": 2.0},
            lr=0.05,
        ),
        "plain softmax": Scenario(head(loss="Softmax"), lr=0.5),
        "adaface": Scenario(head(loss="AdaFace"), poisoned=(2,)),
        "sub-centres and filtering": Scenario(head(sub_centers=3, interclass_filtering_threshold=0.4)),
        "replicated": Scenario(head(model_parallel=False, loss="AdaFace"), {"grad_norm_clip": 5.0}),
        "positives above the quota, on one rank": Scenario(head(sample_ratio=0.04), highest_label=20),
        "dynamic batch": Scenario(head(), dynamic_batch=True),
        "another loss term": Scenario(head(), {"loss_scaling": scaled}, extra_loss=True, poisoned=(1,)),
        "clipping": Scenario(head(), {"grad_norm_clip": 2.0, "loss_scaling": scaled}, lr=0.05),
        "clipping the backbone": Scenario(
            head(), {"backbone_grad_clip": 2.0, "loss_scaling": scaled}, lr=0.05
        ),
        "accumulation": Scenario(
            head(sample_ratio=0.08), {"accumulate_steps": 3, "loss_scaling": scaled}, poisoned=(4,)
        ),
        "accumulation, sampled": Scenario(
            head(center_update="sampled", sample_ratio=0.08), {"accumulate_steps": 2}
        ),
        "decoupled decay": Scenario(head(), {"decoupled_decay": 2.0}, decay=0.0),
        "own centre settings": Scenario(head(center_momentum=0.0, center_lr_scale=0.3)),
        "sgd": Scenario(head(), optimizer="sgd"),
        "adamw, sampled": Scenario(head(center_update="sampled"), optimizer="adamw", lr=0.001),
        "adamw, dense": Scenario(head(center_update="dense"), optimizer="adamw", lr=0.001),
        "adamw": Scenario(
            head(), {"loss_scaling": scaled}, optimizer="adamw", lr=0.001, steps=6, poisoned=(2,)
        ),
        "adamw, accumulation": Scenario(head(), {"accumulate_steps": 2}, optimizer="adamw", lr=0.001),
        "adam with L2 decay, sampled and clipped": Scenario(
            head(center_update="sampled"), {"grad_norm_clip": 2.0}, optimizer="adam", lr=0.001
        ),
        "adagrad": Scenario(gentle, optimizer="adagrad", lr=0.01),
        "adagrad, decoupled decay": Scenario(gentle, {"decoupled_decay": 2.0}, optimizer="adagrad", lr=0.01),
        "bias, correction, weights and an ignored label": Scenario(
            head(loss="Softmax", scale=2, bias=True, sampling_correction=True, ignore_index=3),
            lr=0.5,
            weighted=True,
        ),
        "corrected margin, replicated": Scenario(
            head(loss="CosFace", scale=8, sampling_correction=True, ignore_index=-100, model_parallel=False)
        ),
    }


def low_precision_scenarios(kernels: str) -> dict[str, Scenario]:
    """The scenarios in half precision. Their low scale keeps a cosine's rounding from being blown up."""
    head = {"kernels": kernels, "loss": "CosFace", "scale": 8}
    # The labels pass the largest whole numbers that the two types hold, and float16's largest number.
    wide = {**head, "num_classes": 140_001, "sample_ratio": 0.001}
    scaled = {"loss_scaling": LossScaling(128)}
    rough = LOW_PRECISION_TOLERANCE
    found = {}
    if kernels in ("native", "head") and device.current().has_bfloat16_products:
        found["bfloat16 products"] = Scenario(
            {**head, "bfloat16_products": True}, lr=1e-3, poisoned=(1,), tolerance=rough
        )
    found["bfloat16 centres"] = Scenario({**head, "center_dtype": "bfloat16"}, lr=1e-3, tolerance=rough)
    for dtype in ("bfloat16", "float16"):
        found[f"{dtype} backbone"] = Scenario(
            wide, scaled, lr=1e-3, poisoned=(1,), amp_dtype=dtype, tolerance=rough
        )
    return found
