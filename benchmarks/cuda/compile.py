"""Compile every CUDA family without warnings, with no GPU: `compile.py sm_80 sm_90`.

nvcc comes from CUDA_HOME or the PATH. For the first architecture a family is built with Paddle's binding,
which must link, load and register its operators. For the others, only the device code is compiled, with the
stand-alone binding.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from plsc.kernels import build, operators
from plsc.kernels.build import Toolchain
from tests.kernels.standalone import targets

STRICT = ("-Werror", "all-warnings", "-Xptxas", "-v")
# These were tuned on an H100 to stay in their registers.
NEVER_SPILLING = {("batch_norm", "sm_90"), ("tokens", "sm_90")}


class Failure(Exception):
    """The message has the compiler's own words."""


def run(command: list[str]) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        complaints = [
            line for line in done.stdout.splitlines() if not re.match(r"ptxas info|.* spill ", line)
        ]
        raise Failure("\n".join([" ".join(command), *complaints]))
    return done.stdout


def check_spills(family: str, architecture: str, report: str) -> str:
    kernels = re.findall(r"Function properties for (\w+)\n.* (\d+) bytes spill stores", report)
    if not kernels:
        raise Failure(f"{architecture} {family}: ptxas reported no kernels")
    spilling = [name for name, stored in kernels if int(stored)]
    if spilling and (family, architecture) in NEVER_SPILLING:
        raise Failure(f"{architecture} {family}: registers spill in {', '.join(spilling)}")
    return f"{architecture} {family}: no warnings; {len(spilling)} of {len(kernels)} kernels spill"


def compile_device_code(family: str, architecture: str, folder: Path) -> str:
    command = targets.for_cuda(architecture).extended(STRICT).compile_command(family, folder / "device.cubin")
    command[command.index("-c")] = "-cubin"
    return check_spills(family, architecture, run(command))


def link(family: str, toolchain: Toolchain, folder: Path) -> tuple[Path, str]:
    """The library, and the report of ptxas."""
    compiled = folder / "operators.o"
    library = folder / f"{family}.so"
    report = run(toolchain.extended(STRICT).compile_command(family, compiled))
    strictly = ["-Xlinker", "--no-undefined", "-Xlinker", "--allow-shlib-undefined"]
    run([*toolchain.link, *strictly, str(compiled), "-o", str(library)])
    return library, report


def link_alone(family: str, architecture: str, folder: Path) -> str:
    link(family, targets.for_cuda(architecture), folder)
    return f"{architecture} {family}: it links with the stand-alone binding"


def link_with_paddle(family: str, architecture: str, folder: Path) -> str:
    cuda = build.for_cuda(architecture).extended(["-DPADDLE_WITH_CUDA"])
    toolchain = operators.with_paddle(cuda, "phi", "phi_core", "phi_gpu", "common")
    # Paddle's headers become system headers in place of -w, so that any warning is ours.
    words = [re.sub("^-I", "-isystem=", word) for word in toolchain.compile if word != "-w"]
    # nvcc gives this one even there: Paddle marks a defaulted constructor for the device.
    words.append("--diag-suppress=20012")
    library, report = link(family, replace(toolchain, compile=tuple(words)), folder)

    # It loads without a driver, and even into Paddle's CPU build.
    registered = set(operators.register(library))
    sources = [build.KERNELS / family / name for name in ("operators.h", "cuda/operators.cu")]
    declared = re.findall(r"^PLSC_OPERATOR\((\w+)", "".join(map(Path.read_text, sources)), re.MULTILINE)
    expected = {f"plsc_{name}_gpu" for name in declared}
    if not expected or expected - registered:
        raise Failure(f"{family} registers {sorted(registered)}, not {sorted(expected)}")
    return f"{check_spills(family, architecture, report)}; Paddle registers its {len(expected)} operators"


def main(first: str, *others: str) -> int:
    print(build.version([build.nvcc()]))
    families = sorted(build.families("gpu"))
    work = [(link_with_paddle, family, first) for family in families]
    work += [(compile_device_code, family, other) for other in others for family in families]
    # The binding's host code is the same in every family, so the smallest is enough.
    work.append((link_alone, "update", first))
    failures = 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = [pool.submit(*each, Path(tempfile.mkdtemp(dir=scratch))) for each in work]
        for job in jobs:
            try:
                print(job.result(), flush=True)
            except Failure as failure:
                print(f"FAIL  {failure}", flush=True)
                failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
