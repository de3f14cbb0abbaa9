"""Setting a rank's process up to compute on CPUs: threads, matrix kernels and the allocator."""

import ctypes
import os
import platform
from pathlib import Path

import paddle
import psutil
from paddle.base import core


def default_threads(launched: bool, ranks_on_this_host: int) -> int:
    # Importing Paddle sets OMP_NUM_THREADS=1 where it was unset, in the launcher too, so a 1 is the
    # user's wish only if this process was started with it and not by the launcher.
    asked = int(os.environ.get("OMP_NUM_THREADS", "1"))
    if asked > 1 or ("OMP_NUM_THREADS" in psutil.Process().environ() and not launched):
        return asked
    cores = min(psutil.cpu_count(logical=False) or 1, len(psutil.Process().cpu_affinity()))
    return max(1, cores // ranks_on_this_host)


def tune(threads: int) -> None:
    _unlock_mkl()
    paddle.set_flags({"FLAGS_paddle_num_threads": threads})
    core.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # Paddle allocates every temporary afresh. Keep freed memory, or each step faults it in again.
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def _unlock_mkl() -> None:
    """Paddle's MKL runs SSE code on AMD processors, several times slower, unless told what they can do."""
    processor = set(Path("/proc/cpuinfo").read_text().split("\n\n")[0].split())
    if {"AuthenticAMD", "avx2", "fma"} <= processor:
        has_avx512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"} <= processor
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "7" if has_avx512 else "5")
