"""What an exported model says about itself: a key of ONNX's metadata, or of a Paddle model's JSON."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from plsc.backbones import Architecture
from plsc.checkpoint import Checkpoint
from plsc.checkpoint.manifest import StandardInput, TeacherRecord
from plsc.errors import UserError
from plsc.preprocessing import MIDDLE_GREY, Preprocessing

KEY = "plsc"


class Record(BaseModel, frozen=True):
    architecture: Architecture
    preprocessing: StandardInput
    step: int
    teacher: TeacherRecord | None = None
    weights: str | None = None  # the checkpoint's `weights_checksum`

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Record":
        manifest = checkpoint.manifest
        architecture = replace(manifest.architecture, translation=None)
        return cls(
            architecture=architecture,
            preprocessing=manifest.preprocessing,
            step=checkpoint.step,
            teacher=manifest.teacher,
            weights=weights_checksum(checkpoint),
        )

    @classmethod
    def parse(cls, text: str, source: Path) -> "Record":
        try:
            record = cls.model_validate_json(text)
        except ValidationError as error:
            entry = ".".join(map(str, error.errors()[0]["loc"])) or "content"
            raise UserError(f"{source}: its record `{KEY}` has a missing or wrong {entry}") from None
        if {record.preprocessing.mean, record.preprocessing.std} != {MIDDLE_GREY}:
            raise UserError(f"{source}: its record `{KEY}` has a mean or std other than 127.5")
        # An earlier release recorded the teacher's space at step 0, before the model had learnt it.
        if record.teacher and not record.step:
            return record.model_copy(update={"teacher": None})
        return record

    @property
    def fed(self) -> Preprocessing:
        """What the exported graph takes. It makes the network's own input from that."""
        return self.preprocessing.into(self.architecture.taking(Preprocessing(self.architecture.image_size)))

    def text(self) -> str:
        """The architecture's entries that have their usual value are left out."""
        usual = self.model_dump(mode="json", exclude_defaults=True)["architecture"]
        return json.dumps({**self.model_dump(mode="json", exclude_none=True), "architecture": usual})

    def add_to_paddle_model(self, model_file: Path) -> None:
        """Paddle ignores a key that it does not know, so the record needs no file of its own."""
        model = json.loads(model_file.read_bytes())
        model_file.write_text(json.dumps({**model, KEY: json.loads(self.text())}), encoding="utf-8")

    @classmethod
    def of_paddle_model(cls, model_file: Path) -> "Record | None":
        if model_file.suffix == ".pdmodel":
            return None
        try:
            model = json.loads(model_file.read_bytes())
        except ValueError:
            model = None
        if not isinstance(model, dict) or "program" not in model:
            raise UserError(f"{model_file} is not a Paddle model's .json or .pdmodel file")
        return cls.parse(json.dumps(model[KEY]), model_file) if KEY in model else None


def weights_checksum(checkpoint: Checkpoint) -> str:
    """It is taken from the manifest, so it outlasts a checkpoint that its run has since deleted."""
    file = checkpoint.manifest.backbone
    return f"{file.size}-{file.crc32}"


def refuse_output_name(given: Mapping[str, Any], source: Path) -> None:
    if "output_name" in given:
        raise UserError(f"output_name is for ONNX models, and {source} is none")


def beyond_the_record(given: Mapping[str, Any], recorded: Architecture, source: Path) -> dict[str, Any]:
    """The given fields of `Preprocessing` that a model's record leaves open. The rest must agree with it."""
    refuse_output_name(given, source)
    fixed = ("input_mean", "input_std", "channel_order", "image_size")
    asked = replace(recorded.preprocessing, **given)
    for name in fixed:
        if getattr(asked, name) != getattr(recorded.preprocessing, name):
            flags = f"--{name}" if name == "image_size" else f"--{name}, like --preprocessing,"
            raise UserError(f"{flags} is for other projects' models, and {source} records its own")
    if given.get("resize_mode") == "stretch":
        given = {**Preprocessing().framing, **given}
    return {name: value for name, value in given.items() if name not in fixed}
