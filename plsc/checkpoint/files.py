"""Safetensors files that are synced when written and checked when read."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from pydantic import BaseModel, Field

from plsc.errors import UserError

Tensors = dict[str, np.ndarray]

# safetensors writes bfloat16 from NumPy, but its own NumPy loader has no entry for it.
_DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "BOOL": np.bool_,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class DamagedCheckpoint(UserError):
    """A file of a checkpoint is missing, or is not what was written."""

    def __init__(self, file: Path, reason: str) -> None:
        super().__init__(f"checkpoint {file.parent} is damaged: {file.name} {reason}")


class TensorFile(BaseModel, frozen=True):
    """A manifest's entry for one file of its folder."""

    name: str = Field(pattern=r"^[\w-]+\.(safetensors|json)$")
    size: int
    crc32: int

    @classmethod
    def write(cls, folder: Path, stem: str, tensors: Mapping[str, np.ndarray]) -> "TensorFile":
        # safetensors takes an array's memory as it lies, whatever the strides.
        data = safetensors.numpy.save({key: np.asarray(value, order="C") for key, value in tensors.items()})
        return cls.write_bytes(folder, stem, data)

    @classmethod
    def write_bytes(cls, folder: Path, stem: str, data: bytes, suffix: str = "safetensors") -> "TensorFile":
        file = cls(name=f"{stem}.{suffix}", size=len(data), crc32=zlib.crc32(data))
        write_synced(folder / file.name, data)
        return file

    def read(self, folder: Path) -> Tensors:
        return parse_tensors(self.checked_bytes(folder))

    def checked_bytes(self, folder: Path) -> bytes:
        path = folder / self.name
        if path.is_file() and (size := path.stat().st_size) != self.size:
            raise DamagedCheckpoint(path, f"has {size:,} bytes where {self.size:,} were written")
        data = read_bytes(path)
        if zlib.crc32(data) != self.crc32:
            raise DamagedCheckpoint(path, "does not match its checksum")
        return data


def refuse_unstorable(tensors: Tensors) -> None:
    for key, tensor in tensors.items():
        if tensor.dtype not in _DTYPES.values():
            raise UserError(f"a checkpoint cannot hold the tensor {key}, whose type is {tensor.dtype}")


def parse_tensors(content: bytes) -> Tensors:
    return {
        key: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for key, tensor in safetensors.deserialize(content)
    }


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise DamagedCheckpoint(path, "is missing") from None
    except OSError as error:
        # A permission or a failing mount is no reason to give the checkpoint up for an older one.
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` last through a power cut, as `write_synced` does a file's bytes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
