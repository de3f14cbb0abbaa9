"""Compile and link the CUDA kernels and their Paddle binding, with no GPU: `compile.py sm_80 sm_90`.

The binding takes over a minute, so it is built for the first architecture only.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from plsc.kernels import build, nvcc


def compile_binding(architecture: str, folder: str) -> None:
    compile_command, link_command = build.cuda_commands(architecture)
    source, compiled = build.KERNELS / "cuda/operators.cu", f"{architecture}.o"
    subprocess.run([*compile_command, "-c", source, "-o", compiled], cwd=folder, check=True)
    subprocess.run([*link_command, compiled, "-o", f"{architecture}.so"], cwd=folder, check=True)
    print(f"{architecture}: the kernels and the Paddle binding compile")


def compile_alone(architecture: str, folder: str) -> None:
    """Without Paddle's headers, so that any warning is ours."""
    command = [
        *nvcc.command(architecture),
        "-Werror",
        "all-warnings",
        "-c",
        Path(__file__).with_name("library.cu"),
    ]
    subprocess.run([*command, "-o", f"{architecture}-alone.o"], cwd=folder, check=True)
    print(f"{architecture}: the kernels compile without warnings")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(compile_binding, sys.argv[1], scratch)]
        jobs += [pool.submit(compile_alone, architecture, scratch) for architecture in sys.argv[1:]]
        for job in jobs:
            job.result()
