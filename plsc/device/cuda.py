"""The lines that only a real GPU executes. Beside each call stands where Paddle defines it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.base import core

from plsc.device.gpu import Gpu
from plsc.kernels import build, nvcc

INSTALL = "pip install '.[gpu]' --extra-index-url https://www.paddlepaddle.org.cn/packages/stable/cu126/"


class Cuda(Gpu):
    family, backend = "gpu", "nccl"

    @staticmethod
    def why_absent() -> str | None:
        if not paddle.is_compiled_with_cuda():
            return f"this is Paddle's CPU build: pip uninstall paddlepaddle; {INSTALL}"
        if not paddle.device.cuda.device_count():  # device/cuda/__init__.py
            return "no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES"
        return None

    def count(self) -> int:
        return paddle.device.cuda.device_count()

    def capability(self) -> tuple[int, int]:
        return paddle.device.cuda.get_device_capability(self.number)  # device/cuda/__init__.py

    def set_flags(self, flags: dict[str, Any]) -> None:
        paddle.set_flags(flags)  # common/flags.cc and phi/core/flags.cc

    def description(self) -> str:
        version, (major, minor) = paddle.version, self.capability()  # version/__init__.py
        return (
            f"{paddle.device.cuda.get_device_name(self.number)}, compute capability {major}.{minor}, "
            f"CUDA {version.cuda()}, cuDNN {version.cudnn()}, NCCL {version.nccl()}"
        )

    def compiler_version(self) -> str:
        return build.version([nvcc.program()])

    @contextmanager
    def true_float32(self) -> Iterator[None]:
        allowed = core.get_cublas_switch()  # TF32, which has 11 bits; fluid/pybind/pybind.cc
        core.set_cublas_switch(False)
        try:
            yield
        finally:
            core.set_cublas_switch(allowed)

    def free_bytes(self) -> int:
        free, _total = paddle.cuda.mem_get_info(self.number)  # cuda/__init__.py
        memory = paddle.device.cuda  # What Paddle's allocator holds in reserve is free too.
        return free + memory.memory_reserved(self.number) - memory.memory_allocated(self.number)

    def load_head(self) -> str:
        return build.load_cuda(build.KERNELS / "cuda/operators.cu", "sm_{}{}".format(*self.capability()))

    def configure_predictor(self, config: Any) -> None:
        config.enable_use_gpu(256, self.number)  # fluid/pybind/inference_api.cc
