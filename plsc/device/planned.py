"""A GPU that is not there, for planning a job on a machine without one. Programs for it are never run."""

from typing import Any

import paddle

from plsc.device.gpu import Gpu
from plsc.kernels.build import KernelsUnavailable, Toolchain

DRIVER_BYTES = 2 << 30  # An allowance for CUDA's context, NCCL's buffers and the libraries' code.


class PlannedGpu(Gpu):
    """Like an A100 or an H100, with a working nvcc."""

    family = "gpu"
    backend = "nccl"
    place = paddle.CPUPlace()
    half_types = ("float16", "bfloat16")

    def __init__(self, gibibytes: float, planned_half: str | None) -> None:
        super().__init__()
        self._bytes = round(gibibytes * 2**30)
        self.planned_half = planned_half

    @staticmethod
    def why_absent() -> str | None:
        return None

    def capability(self) -> tuple[int, int]:
        return 8, 0

    def set_flags(self, flags: dict[str, Any]) -> None:
        pass

    def description(self) -> str:
        return f"a GPU with {self._bytes / 2**30:g} GiB"

    def compiler_version(self) -> str:
        return "nvcc"

    def free_bytes(self) -> int:
        return max(self._bytes - DRIVER_BYTES, 0)

    def peak_bytes(self) -> int:
        return 0

    def toolchain(self) -> Toolchain:
        raise KernelsUnavailable("this GPU is only planned")
