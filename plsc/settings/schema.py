"""All the settings of a run together."""

from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any

from plsc.backbones import Architecture, check_backbone_name
from plsc.data import Augmentation
from plsc.declarations import groups
from plsc.errors import UserError
from plsc.preprocessing import INPUT_SETTINGS, Preprocessing


class Settings(
    groups.OutputSettings,
    groups.ValidationSettings,
    groups.AugmentationSettings,
    groups.DataSettings,
    groups.DeviceSettings,
    groups.ScheduleSettings,
    groups.OptimizerSettings,
    groups.HeadSettings,
    groups.BackboneSettings,
):
    @property
    def output_folder(self) -> Path:
        return Path(self.output or "output/run")

    @property
    def architecture(self) -> Architecture:
        return Architecture(**{each.name: getattr(self, each.name) for each in fields(Architecture)})

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(
            **{name: getattr(self, name) for name in INPUT_SETTINGS}, mirror=self.random_mirror
        )

    def with_values(self, **values: Any) -> "Settings":
        parsed = Settings.model_validate(values)
        return self.model_copy(update={name: getattr(parsed, name) for name in values})

    def with_unset(self, **values: Any) -> "Settings":
        """With those of these values whose settings have not been given."""
        return self.with_values(**{name: values[name] for name in values.keys() - self.model_fields_set})

    def augmentation(self) -> Augmentation:
        return Augmentation(
            **{name: getattr(self, name) for name in groups.AugmentationSettings.model_fields}
        )

    def check(self) -> None:
        """Refuse values that are each well formed, but that no run can have together."""
        check_backbone_name(self.backbone)
        if not self.is_static:
            raise UserError(
                "is_static is False, but there is no dynamic-graph trainer: leave is_static out; "
                "a paddle.nn.Layer of your own trains as --backbone package.module:Class"
            )
        if self.use_synthetic_dataset and self.num_classes is None:
            raise UserError("use_synthetic_dataset needs num_classes")
        if not self.use_synthetic_dataset and not self.data_dir:
            raise UserError("there is no data: give --data_dir, or try --config_file quickstart")
        if self.holdout_share and self.use_synthetic_dataset:
            raise UserError("holdout_share needs real data; generated data has `val_targets: generated`")
        self._check_lengths()

    def _check_lengths(self) -> None:
        lengths = [("train_num", self.train_num), ("warmup_num", self.warmup_num)]
        for name, span in lengths + [("decay_boundaries", span) for span in self.decay_boundaries]:
            if (span.unit or self.train_unit) == "step" and span.count % 1:
                raise UserError(f"{name} has {span}, but steps are whole: is train_unit meant to be epoch?")
        if not self.train_num.count:
            raise UserError("train_num is 0, but should be greater than 0")
        for before, after in pairwise(self.decay_boundaries):
            if before.unit == after.unit and before.count >= after.count:
                raise UserError(f"decay_boundaries should rise, but {after} follows {before}")
