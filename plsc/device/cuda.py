"""The lines that only a real GPU executes. Beside each call stands where Paddle defines it."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.base import core

from plsc.device.cuda_versions import NEEDS, require_fitting_nvcc, why_wrong_build
from plsc.device.gpu import Gpu
from plsc.errors import UserError
from plsc.kernels import build, operators


def toolchain_for(architecture: str) -> build.Toolchain:
    with_cuda = build.for_cuda(architecture).extended(["-DPADDLE_WITH_CUDA"])
    return operators.with_paddle(with_cuda, "phi", "phi_core", "phi_gpu", "common")


class Cuda(Gpu):
    family = "gpu"
    backend = "nccl"

    @staticmethod
    def why_absent() -> str | None:
        if not paddle.is_compiled_with_cuda():
            return f"this is Paddle's CPU build: pip uninstall paddlepaddle; {NEEDS[0].install}"
        if not paddle.device.cuda.device_count():  # device/cuda/__init__.py
            return "no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES"
        return None

    def set_up(self, threads: int | None, side_streams: bool) -> None:
        if reason := why_wrong_build(self.capability(), paddle.version.cuda_archs()):  # version/__init__.py
            raise UserError(reason)
        super().set_up(threads, side_streams)

    def count(self) -> int:
        return paddle.device.cuda.device_count()

    def capability(self) -> tuple[int, int]:
        return paddle.device.cuda.get_device_capability(self.number)  # device/cuda/__init__.py

    def set_flags(self, flags: dict[str, Any]) -> None:
        paddle.set_flags(flags)  # common/flags.cc and phi/core/flags.cc

    def description(self) -> str:
        version = paddle.version  # version/__init__.py
        major, minor = self.capability()
        return (
            f"{paddle.device.cuda.get_device_name(self.number)}, compute capability {major}.{minor}, "
            f"CUDA {version.cuda()}, cuDNN {version.cudnn()}, NCCL {version.nccl()}"
        )

    def compiler_version(self) -> str:
        line = build.version([build.nvcc()])
        driver = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))  # 12060 for CUDA 12.6
        if release := re.search(r"release (\d+)\.(\d+)", line):
            nvcc_version = (int(release[1]), int(release[2]))
            driver_version = divmod(driver.value // 10, 100)
            require_fitting_nvcc(self.capability(), nvcc_version, driver_version)
        return line

    @contextmanager
    def true_float32(self) -> Iterator[None]:
        # TF32 has 11 bits. Products and convolutions each have a switch for it; fluid/pybind/pybind.cc
        products = core.get_cublas_switch()
        convolutions = core.get_cudnn_switch()
        core.set_cublas_switch(False)
        core.set_cudnn_switch(False)
        try:
            yield
        finally:
            core.set_cublas_switch(products)
            core.set_cudnn_switch(convolutions)

    def free_bytes(self) -> int:
        free, _total = paddle.cuda.mem_get_info(self.number)  # cuda/__init__.py
        memory = paddle.device.cuda  # What Paddle's allocator holds in reserve is free too.
        return free + memory.memory_reserved(self.number) - memory.memory_allocated(self.number)

    def peak_bytes(self) -> int:
        return paddle.device.cuda.max_memory_reserved(self.number)  # device/cuda/__init__.py

    def toolchain(self) -> build.Toolchain:
        self.compiler_version()  # This refuses an nvcc that does not fit the card or the driver.
        return toolchain_for("sm_{}{}".format(*self.capability()))

    def configure_predictor(self, config: Any) -> None:
        config.enable_use_gpu(256, self.number)  # fluid/pybind/inference_api.cc
