"""Compile the CUDA kernels, and link and load their Paddle binding, with no GPU: `compile.py sm_80 sm_90`.

nvcc comes from CUDA_HOME or the PATH. The binding takes over a minute, so it is built for
the first architecture only.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from paddle.utils.cpp_extension import extension_utils

from plsc.kernels import build, nvcc


def compile_binding(architecture: str, folder: str) -> None:
    compile_command, link_command = build.cuda_commands(architecture)
    source, compiled = build.KERNELS / "cuda/operators.cu", f"{architecture}.o"
    subprocess.run([*compile_command, "-c", source, "-o", compiled], cwd=folder, check=True)
    library = Path(folder, f"{architecture}.so")
    strictly = ["-Xlinker", "--no-undefined", "-Xlinker", "--allow-shlib-undefined"]
    subprocess.run([*link_command, *strictly, compiled, "-o", library], cwd=folder, check=True)
    # It loads without a driver, and even into Paddle's CPU build.
    registered = set(extension_utils.load_op_meta_info_and_register_op(str(library)))
    declared = source.read_text() + (build.KERNELS / "common/operators.h").read_text()
    expected = {f"plsc_{name}" for name in re.findall(r"^PLSC_OPERATOR\((\w+)", declared, re.MULTILINE)}
    if not expected or expected - registered:
        sys.exit(f"the library registers {sorted(registered)}, not {sorted(expected)}")
    print(f"{architecture}: the Paddle binding links, loads, and registers its {len(expected)} operators")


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
    print(build.version([nvcc.program()]))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(compile_binding, sys.argv[1], scratch)]
        jobs += [pool.submit(compile_alone, architecture, scratch) for architecture in sys.argv[1:]]
        for job in jobs:
            job.result()
