"""A rank that computes on CPUs: its threads, matrix kernels and allocator."""

import ctypes
import os
import platform
import resource
from pathlib import Path

import paddle
import psutil
from paddle.base import core

from passes.ir import Program
from plsc import launcher
from plsc.device.base import Device
from plsc.kernels import build, operators

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Cpu(Device):
    kind = "CPU"
    holders = "hosts"
    compiler = "g++"
    place = paddle.CPUPlace()
    backend = "gloo"
    cosine_cache_bytes = 256 << 20
    keeps_biased_variance = True
    # Larger feature maps leave the cache, and the allocator maps their memory anew for each layer.
    values_to_embed_at_once = 8 * 3 * 112 * 112
    _threads: int | None = None

    def __init__(self) -> None:
        self.has_bfloat16_products = "avx512_bf16" in _processor().get("flags", "").split()

    def set_up(self, threads: int | None, side_streams: bool) -> None:
        paddle.set_device("cpu")
        _unlock_mkl()
        self._threads = threads or launcher.default_threads()
        paddle.set_flags({"FLAGS_paddle_num_threads": self._threads})
        self.prepare_thread()

    def prepare_thread(self) -> None:
        if self._threads:
            core.set_num_threads(self._threads)

    def prepare_for_training(self, program: Program) -> None:
        if platform.libc_ver()[0] == "glibc":
            # Paddle allocates every temporary afresh. Keep freed memory, or each step faults it in again.
            mallopt = ctypes.CDLL(None).mallopt
            trim_threshold = -1
            mmap_max = -4
            mallopt(trim_threshold, -1)
            mallopt(mmap_max, 0)

    def release_memory(self) -> None:
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def connect(self) -> None:
        """Gloo's communicator was already made when the ranks met."""

    def description(self) -> str:
        processor = _processor()
        name = processor.get("model name", platform.machine())
        # A virtual machine often hides the model from the name.
        if "model" not in processor:
            return name
        return f"{name} (family {processor['cpu family']}, model {processor['model']})"

    def compiler_version(self) -> str:
        return build.version(build.cpu_compiler())

    def free_bytes(self) -> int:
        limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
        room = min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])
        room //= launcher.ranks_on_this_host()
        addresses, _ = resource.getrlimit(resource.RLIMIT_AS)
        if addresses != resource.RLIM_INFINITY:
            room = min(room, addresses - psutil.Process().memory_info().vms)
        return room

    def peak_bytes(self) -> int:
        return launcher.peak_resident_bytes()

    def toolchain(self) -> build.Toolchain:
        return operators.with_paddle(build.for_cpu(), "iomp5", "dnnl")


def _processor() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def _unlock_mkl() -> None:
    """Paddle's MKL runs SSE code on AMD processors, several times slower, unless told what they can do."""
    processor = _processor()
    flags = set(processor.get("flags", "").split())
    if processor.get("vendor_id") == "AuthenticAMD" and {"avx2", "fma"} <= flags:
        has_avx512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"} <= flags
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "7" if has_avx512 else "5")
