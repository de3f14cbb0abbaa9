"""How the CUDA kernels are compiled. Nothing here needs Paddle."""

import os
import shutil
from pathlib import Path


def program() -> str:
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    nvcc = shutil.which("nvcc", path=home / "bin") if "CUDA_HOME" in os.environ else shutil.which("nvcc")
    return nvcc or str(home / "bin/nvcc")


def command(architecture: str) -> list[str]:
    """nvcc and its flags, for example for sm_90. No fast maths: NaN must reach the overflow check."""
    flags = ["-std=c++17", "-O3", f"-arch={architecture}", "--expt-relaxed-constexpr", "-Xcompiler", "-fPIC"]
    return [program(), *flags, f"-I{Path(__file__).parent}"]
