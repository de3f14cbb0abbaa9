"""manifest.json: what a checkpoint holds, and the size and checksum of each of its files."""

import base64
import json
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from plsc.backbones import Architecture
from plsc.checkpoint.files import DamagedCheckpoint, TensorFile, read_bytes, write_synced
from plsc.errors import UserError
from plsc.preprocessing import MIDDLE_GREY, RESIZE_SETTINGS, Preprocessing

MANIFEST = "manifest.json"
FORMAT_VERSION = 4
SIGNATURE_IMAGES = 4


class StandardInput(BaseModel, frozen=True):
    """What an embedder or an exported model is fed: (pixel - mean) / std, channels first."""

    color: Literal["RGB"] = "RGB"
    mean: float = MIDDLE_GREY
    std: float = MIDDLE_GREY
    mirror: bool  # The run trained on mirrored images too, so a mirror image keeps its class.
    # Formats 1 and 2 had only the default.
    resize_filter: Literal["area", "bilinear", "bicubic", "pillow_bilinear"] = "area"
    resize_mode: Literal["stretch", "crop"] = "stretch"
    crop_share: float = Field(default=1.0, gt=0, le=1)
    crop_rounding: Literal["down", "even"] = "down"

    @classmethod
    def of(cls, preprocessing: Preprocessing) -> "StandardInput":
        return cls.model_validate({"mirror": preprocessing.mirror, **preprocessing.resizing._asdict()})

    def into(self, architecture: Architecture) -> Preprocessing:
        return replace(architecture.preprocessing, **self.model_dump(include={"mirror", *RESIZE_SETTINGS}))


class TeacherRecord(BaseModel, frozen=True):
    """The model whose embeddings a run learned."""

    source: str
    signatures: list[str]  # `Model.signature` without and with mirroring, as float16 in Base64
    shares_space: bool  # The weights have learnt to give its embeddings.
    weights: str | None = None  # as in `ModelIdentity`
    earlier: "TeacherRecord | None" = None  # its own teacher

    @staticmethod
    def encoded(signature: np.ndarray) -> str:
        return base64.b64encode(signature.astype("<f2").tobytes()).decode()

    def shared_spaces(self) -> Iterator["TeacherRecord"]:
        """This teacher and those before it, as far as each student has learnt its teacher's embeddings."""
        if self.shares_space:
            yield self
            if self.earlier:
                yield from self.earlier.shared_spaces()

    def signature(self, mirror: bool) -> np.ndarray:
        values = np.frombuffer(base64.b64decode(self.signatures[mirror]), "<f2")
        return values.astype(np.float32).reshape(SIGNATURE_IMAGES, -1)


class Progress(BaseModel):
    """Where a run stands, in terms that hold for any number of ranks."""

    step: int = 0
    epoch: int = 0
    images_in_epoch: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    is_whitened: bool = False
    # The losses since the last logged step.
    loss_sum: float = 0.0
    loss_count: int = 0
    health_sums: dict[str, float] = {}  # of the same steps


class Description(BaseModel):
    """What the writer of a checkpoint says about it."""

    architecture: Architecture
    preprocessing: StandardInput
    progress: Progress = Progress()
    num_classes: int = 0
    data_fingerprint: str = ""
    data_marks: dict[str, str] = {}
    began_in: int = FORMAT_VERSION  # the format of the run's first checkpoint
    network_obstacle: str | None = None  # Why a user's Layer could not be stored.
    teacher: TeacherRecord | None = None
    settings: dict[str, Any] = {}
    scores: dict[str, float] = {}  # Accuracy by validation set, if this step was validated.
    score_floor: float | None = None  # The sum that a later checkpoint needs, to become the best.
    floors: dict[str, dict[str, float]] = {}  # What a later checkpoint needs in each score of each set.
    may_be_best: bool = True  # False if it is below one of the `floors`, or too few identities were scored.

    @property
    def ranked_by(self) -> tuple[set[str], str | None]:
        return set(self.scores), self.settings.get("best_metric")

    @property
    def least_sum(self) -> float:
        return sum(self.scores.values()) if self.score_floor is None else self.score_floor


class Lineage(NamedTuple):
    """What the weights have been trained on, in this run and in all that it started from."""

    held_out: np.ndarray  # The ids of this run's classes that it did not train on.
    names: np.ndarray  # `ClassNames.hashes`
    numbers: np.ndarray  # The hashes of labels that are only positions.
    checksums: np.ndarray  # `Dataset.checksums`. Those of earlier runs have the class id -1.


class Part(BaseModel):
    """The rows of classes start to stop, of every table."""

    start: int
    stop: int
    file: TensorFile


class Shard(BaseModel):
    """One rank's classes."""

    start: int
    stop: int
    layout: dict[str, Any]
    shared: TensorFile
    parts: list[Part]


class Manifest(Description):
    backbone: TensorFile
    state: TensorFile
    classes: TensorFile | None
    network: TensorFile | None = None
    lineage: TensorFile | None = None
    shards: list[Shard]

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}
        content["crc32"] = _checksum(content)
        write_synced(folder / MANIFEST, json.dumps(content, indent=1).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        data = read_bytes(path)
        try:
            content = json.loads(data)
        except ValueError:
            raise DamagedCheckpoint(path, "is not valid JSON") from None
        version = content.get("format_version") if isinstance(content, dict) else None
        if not isinstance(version, int):
            raise DamagedCheckpoint(path, "has no format version")
        if version > FORMAT_VERSION:
            raise UserError(
                f"checkpoint {folder} has format version {version}, and this plsc reads "
                f"up to {FORMAT_VERSION}: upgrade plsc-static"
            )
        if content.pop("crc32", None) != _checksum(content):
            raise DamagedCheckpoint(path, "does not match its checksum")
        try:
            return cls.model_validate(content if version == FORMAT_VERSION else _upgraded(content))
        except ValidationError as error:
            entry = ".".join(map(str, error.errors()[0]["loc"]))
            raise DamagedCheckpoint(path, f"has a missing or wrong {entry}") from None


def _upgraded(content: dict[str, Any]) -> dict[str, Any]:
    began_in = 2 if content.get("earlier_data_rules", True) else 3
    # Before its first step, a run used to claim its teacher's space.
    if content.get("teacher") and not content.get("progress", {}).get("step"):
        content["teacher"]["shares_space"] = False
    return {**content, "began_in": began_in}


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
