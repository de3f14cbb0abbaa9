"""The settings that the data and the network suggest. A recipe, a flag or a resumed run overrides them."""

import math
from typing import Any

from plsc.backbones import Architecture
from plsc.backbones.registry import TRANSLATED
from plsc.data import Dataset
from plsc.importing import late_imports
from plsc.settings import Layers, Level, Settings, default
from plsc.settings.groups import usual_sample_ratio
from plsc.settings.layers import LENGTHS
from plsc.settings.values import Span

_FEWEST_STEPS = 200
_EPOCHS = 30
_FEWEST_RESNET_STEPS = 100  # It learns a small set in as many, and then only forgets.
_TUNING_BATCHES = (8, 16, 32, 64)
_TUNING_EPOCHS = 10
_MANY_TUNING_STEPS = 20_000
_TUNING_JITTER = {"rotation_jitter": 10, "scale_jitter": 0.15, "shear_jitter": 10, "shift_jitter": 0.08}
# docs/reference/results.md has what these give. Momentum's `lr` is for `lr_batch_size` images a step.
_WITH_MOMENTUM: dict[str, Any] = {"lr": 0.2}
_WITH_ADAMW: dict[str, Any] = {"weight_decay": 0.05, "decay_norms_and_biases": False}
_MOST_WHITENED = 50_000  # images; whitening has been measured on small sets only
# AdamW's rates for 16 images a step, before `backbone_lr_scale`.
_USUAL_RATE = 6e-4
_CAUTIOUS_RATE = 1.2e-4
_CENTER_RATE = 1e-2


def names(settings: Settings) -> list[str]:
    """The settings that this file may choose for such a run."""
    found = ["sample_ratio", *LENGTHS]
    if settings.fit_to_data:
        found += ["batch_size", "validation_interval_step", *_TUNING_JITTER]
    if settings.fit_to_network:
        found += ["optimizer", "freeze_batch_norm", "whiten", "lr", "center_lr_scale", *_WITH_ADAMW]
    return found


def from_the_data(layers: Layers, dataset: Dataset, ranks: int) -> None:
    def suggest(**values: Any) -> Settings:
        layers.add(Level.SUGGESTED, "the data", **values)
        return layers.settings

    settings = suggest(sample_ratio=usual_sample_ratio(dataset.num_classes, bool(layers.settings.sampler)))
    images = len(dataset) // ranks
    if settings.fit_to_data:
        batch = max((size for size in _TUNING_BATCHES if size <= images // 8), default=_TUNING_BATCHES[0])
        batch = min(batch, max(images, 1))
        if group := settings.images_per_class:
            classes_in_a_batch = max(batch // group, 2)
            batch = group * min(classes_in_a_batch, len(dataset.class_ends))
        settings = suggest(batch_size=batch, **_TUNING_JITTER)
    epoch = max(images // (settings.batch_size * settings.accumulate_steps), 1)
    if layers.has("train_num"):
        in_epochs = (settings.train_num.unit or settings.train_unit) == "epoch"
        steps = round(settings.train_num.count * (epoch if in_epochs else 1))
    else:
        usual = default("train_num").count
        if settings.fit_to_data:
            most = max(_MANY_TUNING_STEPS, 2 * epoch)
            wanted = min(_TUNING_EPOCHS * epoch, most)
        else:
            wanted = min(_EPOCHS * epoch, usual)
        tunes_a_resnet = settings.fit_to_data and settings.backbone == "ResNet"
        fewest = _FEWEST_RESNET_STEPS if tunes_a_resnet else _FEWEST_STEPS
        steps = max(fewest, wanted)
        boundaries = [Span(each.count * steps // usual, "step") for each in default("decay_boundaries")]
        suggest(train_num=Span(steps, "step"), decay_boundaries=boundaries)
    if settings.fit_to_data:
        a_fifth = max(steps // 5, 1)
        interval = min(a_fifth, default("validation_interval_step"))
        suggest(warmup_num=Span(steps // 10, "step"), validation_interval_step=interval)
    else:
        suggest(warmup_num=Span(min(steps // 10, default("warmup_num").count), "step"))


def from_the_network(layers: Layers, images: int, ranks: int) -> None:
    """Suggest the settings that depend on the network. This may load Paddle and build the backbone."""
    settings = layers.settings
    architecture = Architecture.of(layers.settings)
    measures_size = not layers.has("embedding_size") and not architecture.is_built_in
    if not measures_size and not settings.fit_to_network:
        return
    with late_imports():
        from plsc.backbones.graph import output_size
    # A Layer that is not told the length of its embeddings has its own.
    if measures_size and (not architecture.is_told_its_size or "embedding_size" in settings.backbone_args):
        layers.add(
            Level.SUGGESTED,
            "the network",
            embedding_size=output_size(architecture) or settings.embedding_size,
        )
    if settings.fit_to_network:
        layers.add(Level.SUGGESTED, "the network", optimizer="adamw")
        is_adamw = layers.settings.optimizer == "adamw"
        fitted = _for_adamw(layers.settings, images, ranks) if is_adamw else _WITH_MOMENTUM
        layers.add(Level.SUGGESTED, "the network", **fitted)


def _for_adamw(settings: Settings, images: int, ranks: int) -> dict[str, Any]:
    from plsc.backbones.graph import op_kinds

    architecture = Architecture.of(settings)
    kinds = op_kinds(architecture)
    has_norms = "batch_norm_" in kinds
    # AdamW's steps do not shrink with the weights, which are small in a deep face network, and of any size
    # in a graph whose batch norms were merged away.
    is_delicate = (
        kinds & {"softmax", "layer_norm"}
        or architecture.backbone.startswith("FresResNet")
        or (settings.backbone == TRANSLATED and not has_norms)
    )
    rate = _CAUTIOUS_RATE if is_delicate else _USUAL_RATE
    batch = settings.batch_size * settings.accumulate_steps * ranks
    # A rate that grew in proportion to the batch would destroy the weights.
    growth = math.sqrt(min(batch, _TUNING_BATCHES[-1]) / 16)
    is_frozen = settings.freeze_backbone or settings.freeze_layers or settings.freeze_batch_norm
    may_change = (
        bool(settings.pretrained) and not settings.teacher and not is_frozen and settings.sub_centers == 1
    )
    return {
        **_WITH_ADAMW,
        "whiten": may_change and architecture.can_be_whitened and images <= _MOST_WHITENED,
        "freeze_batch_norm": has_norms and bool(settings.pretrained),
        "lr": float(f"{rate * growth * settings.lr_batch_size / batch:.3g}"),
        "center_lr_scale": round(_CENTER_RATE / rate),
    }
