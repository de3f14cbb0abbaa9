"""An ONNX model as an embedder. It needs no Paddle."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from plsc import launcher
from plsc.convert.onnx_files import load_onnx, open_session
from plsc.convert.onnx_input import OnnxInput
from plsc.errors import UserError, failing_as
from plsc.models.exported import ExportedEmbedder, require_files

log = logging.getLogger(__name__)

_CUDA = "CUDAExecutionProvider"
_NVIDIA_DRIVER = Path("/dev/nvidiactl")


class OnnxEmbedder(ExportedEmbedder):
    def __init__(self, file: Path, given: Mapping[str, Any], device: str) -> None:
        require_files(file)
        self._input = OnnxInput.of(load_onnx(file), file, given)
        takes_gpu = device != "cpu" and _CUDA in onnxruntime.get_available_providers()
        self._file = file.resolve()
        self._version = _version_of(file)
        self._providers = [(_CUDA, {"device_id": launcher.device_number()})] if takes_gpu else []
        self._sessions: dict[int, Any] = {}
        with failing_as(f"{file} does not run as an ONNX model of embeddings"):
            super().__init__(self._input.record, self._input.fed, self._input.batch)
        wants_gpu = device == "gpu" or (device == "auto" and _NVIDIA_DRIVER.exists())
        if wants_gpu and _CUDA not in self._session().get_providers():
            log.warning(f"{file} runs on the CPU. For the GPU, replace onnxruntime with onnxruntime-gpu")

    def _run(self, images: np.ndarray) -> np.ndarray:
        with failing_as(f"{self._file} does not run on this input"):
            return self._session().run([self._input.output], self._input.feed(images))[0]

    def _session(self) -> Any:
        """One for each process, since a fork does not copy a session's threads."""
        if os.getpid() not in self._sessions:
            if _version_of(self._file) != self._version:
                raise UserError(f"{self._file} has changed since it was loaded; load it again after the fork")
            self._sessions[os.getpid()] = open_session(self._file, self._providers)
        return self._sessions[os.getpid()]


def _version_of(file: Path) -> tuple[int, ...]:
    if not file.is_file():
        return ()
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
