"""All the settings of a run together."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import Field, field_serializer

from plsc.errors import UserError
from plsc.importing import import_own
from plsc.own_code import UNNAMED, name_of
from plsc.settings import groups
from plsc.settings.values import plain_keywords

FUNCTION_SETTINGS = ("backbone", "loss", "sampler", *groups.OwnFunctionSettings.model_fields)


class Settings(
    groups.OutputSettings,
    groups.OwnFunctionSettings,
    groups.ValidationSettings,
    groups.AugmentationSettings,
    groups.DataSettings,
    groups.DeviceSettings,
    groups.ScheduleSettings,
    groups.OptimizerSettings,
    groups.HeadSettings,
    groups.TeacherSettings,
    groups.BackboneSettings,
):
    # These have no flag: the `data` of `plsc.train`, the `ArrayKind` of that, and an ONNX file's graph.
    data: Any = Field(None, exclude=True, repr=False)
    input_array: Any = Field(None, exclude=True)
    translation: str | None = Field(None, exclude=True, repr=False)

    @field_serializer(*FUNCTION_SETTINGS)
    def _by_name(self, value: Any) -> str | None:
        return None if value is None else name_of(value)

    @field_serializer("backbone_args")
    def _as_json(self, value: dict[str, Any]) -> dict[str, Any]:
        return plain_keywords(value)

    @property
    def output_folder(self) -> Path:
        return Path(self.output or "output/run")

    def function(self, name: str) -> Any:
        """The function that a setting such as `transform` gives, or None."""
        given = getattr(self, name)
        found = import_own(name, given, "function") if isinstance(given, str) else given
        if found is not None and not callable(found):
            raise UserError(f"{name} {given} is not a function")
        return found

    def check(self) -> None:
        """Refuse values that are each well formed, but that no run can have together."""
        for name in FUNCTION_SETTINGS:
            value = getattr(self, name)
            if isinstance(value, str) and value.endswith(UNNAMED):
                raise UserError(
                    f"{name} was given as a Python object, which the name {value.removesuffix(UNNAMED)} does "
                    "not describe in full: give plsc.train that object again"
                )
        if not self.is_static:
            raise UserError(
                "is_static is False, but there is no dynamic-graph trainer: leave is_static out; "
                "a paddle.nn.Layer of your own trains as --backbone package.module:Class"
            )
        if self.use_synthetic_dataset and self.num_classes is None:
            raise UserError("use_synthetic_dataset needs num_classes")
        if not self.use_synthetic_dataset and not self.data_dir and self.data is None:
            raise UserError("there is no data: give --data_dir, or try --config_file quickstart")
        if self.holdout_share and self.use_synthetic_dataset:
            raise UserError("holdout_share needs real data; generated data has `val_targets: generated`")
        if self.use_synthetic_dataset and self.merge_classes:
            raise UserError("merge_classes needs real data")
        if self.images_per_class and self.images_per_visit > 1:
            raise UserError("images_per_class and images_per_visit each order the images: give only one")
        if (self.ranks or self.gpu_memory) and not self.dry_run:
            raise UserError(
                "ranks and gpu_memory only plan a job: add --dry_run True. To train on several GPUs, run "
                "python -m paddle.distributed.launch --gpus 0,1 tools/train.py"
            )
        if self.gpu_memory and self.device == "cpu":
            raise UserError("gpu_memory plans a job on GPUs, but device is cpu")
        self._check_lengths()

    def _check_lengths(self) -> None:
        lengths = [("train_num", self.train_num), ("warmup_num", self.warmup_num)]
        for name, span in lengths + [("decay_boundaries", span) for span in self.decay_boundaries]:
            if (span.unit or self.train_unit) == "step" and span.count % 1:
                raise UserError(
                    f"{name} has {span}, but steps must be whole numbers: is train_unit meant to be epoch?"
                )
        if not self.train_num.count:
            raise UserError("train_num is 0, but should be greater than 0")
        for before, after in pairwise(self.decay_boundaries):
            if before.unit == after.unit and before.count >= after.count:
                raise UserError(f"decay_boundaries must increase, but {after} follows {before}")
