"""A rank that computes on a GPU. The tests run all of this on a simulated GPU; cuda.py has the rest."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import paddle

from passes import ir
from passes.ir import Operation, Program, Value
from plsc import launcher
from plsc.device.base import Device

_SIDE_STREAM = "plsc_side"


class Gpu(Device):
    kind = "GPU"
    holders = "GPUs"
    compiler = "the CUDA toolkit (nvcc)"
    layouts = ("NCHW", "NHWC")
    cosine_cache_bytes = 2 << 30
    workspace_bytes = 4000 << 20
    pays_for_launches = True
    checks_values = False
    norms_need_input_gradient = True
    needs_trial = True
    has_reduce_scatter = True
    family: str  # Paddle's name for the device

    def __init__(self) -> None:
        self.number = launcher.device_number(self.family)
        self.has_fused_attention = self.capability()[0] in (8, 9)  # those for which Paddle builds it

    @staticmethod
    @abstractmethod
    def why_absent() -> str | None:
        """Why this machine has no such device, or None if it has one."""

    @abstractmethod
    def capability(self) -> tuple[int, int]: ...

    @abstractmethod
    def set_flags(self, flags: dict[str, Any]) -> None:
        """Set flags that only Paddle's CUDA build has."""

    def set_up(self, threads: int | None, side_streams: bool) -> None:
        self.place = paddle.set_device(f"{self.family}:{self.number}")
        self.side_streams = side_streams
        # V100 and T4 raise on a bfloat16 product.
        self.half_types = ("float16", "bfloat16") if self.capability() >= (8, 0) else ("float16",)
        flags = {"FLAGS_conv_workspace_size_limit": self.workspace_bytes >> 20}
        if os.environ.get("FLAGS_cudnn_deterministic", "0").lower() in ("0", "false"):  # noqa: SIM112
            flags["FLAGS_cudnn_exhaustive_search"] = True  # Paddle refuses the two together
        self._set_unless_given(flags)

    def prepare_for_training(self, program: Program) -> None:
        # Without this flag, a float16 batch norm in NHWC transposes its input and its output. With it, other
        # batch norms gain nothing, and their gradient loses precision.
        norms = [op for op in ir.walk(program.global_block()) if ir.kind(op) == "batch_norm_"]
        forms = set()
        for op in norms:
            images = op.operand_source(0)
            if images.ndim > 2:
                forms.add((images.dtype, op.attrs()["data_format"]))
        all_are_half_nhwc = forms == {(paddle.float16, "NHWC")}
        self._set_unless_given({"FLAGS_cudnn_batchnorm_spatial_persistent": all_are_half_nhwc})

    def _set_unless_given(self, flags: dict[str, Any]) -> None:
        """The user's environment has the last word."""
        self.set_flags({name: value for name, value in flags.items() if name not in os.environ})

    @property
    def families(self) -> frozenset[str]:
        """On a GPU, the attention family is Paddle's fused op."""
        return super().families | ({"attention"} if self.has_fused_attention else set())

    def build_kernels(self, family: str) -> None:
        if family != "attention":
            super().build_kernels(family)

    def load_kernels(self, family: str) -> str:
        if family == "attention":
            return f"attention-{paddle.version.commit[:12]}"
        return super().load_kernels(family)

    def release_memory(self) -> None:
        if paddle.is_compiled_with_cuda():
            paddle.device.cuda.empty_cache()

    def connect(self) -> None:
        # Meeting makes a process group, which only the dynamic graph's collectives look for.
        paddle.distributed.collective._init_parallel_env(self.backend)

    def upload(self, value: Value) -> Value:
        # Even `memcpy_h2d` runs on the host if its input is there. This op runs where its first input is, and
        # the executor copies the second over, on a stream of its own.
        if value.dtype == paddle.float32:
            return ir.ops.multiply(paddle.ones([1], value.dtype), value)
        return ir.ops.bitwise_or(paddle.zeros([1], value.dtype), value)

    def download(self, value: Value) -> Value:
        return ir.ops.memcpy_d2h(value, 0)

    def move_aside(self, ops: Sequence[Operation]) -> None:
        if not self.side_streams:
            return
        for op in ops:
            op.set_execution_stream(_SIDE_STREAM)
            # The executor would otherwise queue a collective only when nothing else is left to queue.
            op.set_scheduling_priority(0)
