"""manifest.json: what a checkpoint holds, and the size and checksum of each of its files."""

import json
import zlib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from plsc.backbones import Architecture
from plsc.checkpoint.files import DamagedCheckpoint, TensorFile, read_bytes, write_synced
from plsc.errors import UserError

MANIFEST = "manifest.json"
FORMAT_VERSION = 2


class Preprocessing(BaseModel, frozen=True):
    """An embedder or an exported model takes (pixel - mean) / std, channels first."""

    color: Literal["RGB"] = "RGB"
    mean: float = 127.5
    std: float = 127.5
    mirror: bool  # The run trained on mirrored images too, so a mirror image keeps its class.


class Progress(BaseModel):
    """Where a run stands, in terms that hold for any number of ranks."""

    step: int = 0
    epoch: int = 0
    images_in_epoch: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    # The losses since the last logged step.
    loss_sum: float = 0.0
    loss_count: int = 0
    health_sums: dict[str, float] = {}  # of the same steps


class Description(BaseModel):
    """What the writer of a checkpoint says about it."""

    architecture: Architecture
    preprocessing: Preprocessing
    progress: Progress = Progress()
    num_classes: int = 0
    data_fingerprint: str = ""
    data_marks: dict[str, str] = {}
    network_obstacle: str | None = None  # Why a user's Layer could not be stored.
    settings: dict[str, Any] = {}
    scores: dict[str, float] = {}  # Accuracy by validation set, if this step was validated.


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
        if not isinstance(content, dict) or not isinstance(version := content.get("format_version"), int):
            raise DamagedCheckpoint(path, "has no format version")
        if version > FORMAT_VERSION:
            raise UserError(
                f"checkpoint {folder} has format version {version}, and this plsc reads "
                f"up to {FORMAT_VERSION}: upgrade plsc-static"
            )
        if content.pop("crc32", None) != _checksum(content):
            raise DamagedCheckpoint(path, "does not match its checksum")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            entry = ".".join(map(str, error.errors()[0]["loc"]))
            raise DamagedCheckpoint(path, f"has a missing or wrong {entry}") from None


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
