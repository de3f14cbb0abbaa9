"""The settings that follow from the backbone when the user does not set them. They build it, with Paddle."""

from typing import Any

from plsc import logs
from plsc.backbones.registry import TRANSLATED
from plsc.settings import Settings

# Rates are for `lr_batch_size` images a step. docs/reference/results.md has what they give.
_WITH_MOMENTUM: dict[str, Any] = {"lr": 0.2}
_WITH_ADAMW: dict[str, Any] = {
    "lr": 1e-3,
    "center_lr_scale": 10,
    "weight_decay": 0.05,
    "decay_norms_and_biases": False,
}
# A resumed run keeps what these were.
FOLLOW_THE_NETWORK = {"optimizer", *_WITH_MOMENTUM, *_WITH_ADAMW}


def with_tuning_defaults(settings: Settings) -> Settings:
    if "optimizer" not in settings.model_fields_set and _needs_adamw(settings):
        settings = settings.with_values(optimizer="adamw")
    return settings.with_unset(**(_WITH_ADAMW if settings.optimizer == "adamw" else _WITH_MOMENTUM))


def _needs_adamw(settings: Settings) -> bool:
    """Momentum's usual rates destroy a transformer, and a graph whose batch norms were merged away."""
    with logs.keeping_the_root_logger():
        from plsc.backbones.graph import op_kinds
    kinds = op_kinds(settings.architecture)
    is_merged = settings.architecture.backbone == TRANSLATED and "batch_norm_" not in kinds
    return is_merged or bool(kinds & {"softmax", "layer_norm"})


def with_measured_size(settings: Settings) -> Settings:
    """A Layer that is not told the length of its embeddings has its own."""
    architecture = settings.architecture
    if "embedding_size" in settings.model_fields_set or architecture.is_built_in:
        return settings
    with logs.keeping_the_root_logger():
        from plsc.backbones.graph import output_size
    if architecture.is_told_its_size and "embedding_size" not in settings.backbone_args:
        return settings
    return settings.with_values(embedding_size=output_size(architecture) or settings.embedding_size)
