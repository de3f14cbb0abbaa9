"""Compile and link the CUDA kernels and their Paddle binding, with no GPU: `compile.py sm_80 sm_90`."""

import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from plsc.kernels import build, nvcc

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for architecture in sys.argv[1:]:
            compile_command, link_command = build.cuda_commands(architecture)
            kernels = [*nvcc.command(architecture), "-Werror", "all-warnings", "-c"]
            for command in (
                [*kernels, Path(__file__).with_name("library.cu"), "-o", "library.o"],
                [*compile_command, "-c", build.KERNELS / "cuda/operators.cu", "-o", "operators.o"],
                [*link_command, "operators.o", "-o", "operators.so"],
            ):
                if status := subprocess.run(command, cwd=folder).returncode:
                    sys.exit(status)
            print(f"{architecture}: the kernels and the Paddle binding compile")
