"""`plsc check`, with the CUDA operators compiled for the emulator in place of the CPU's."""

import sys

from plsc.commands import run
from plsc.kernels import build
from tests.launching import ROOT

compiler = ["c++", "-std=c++17", "-O1", "-fPIC", "-w", f"-I{ROOT / 'benchmarks/cuda/emulator'}"]
build.register(
    [build.KERNELS / "cuda/operators.cu"],
    [*compiler, *build.INCLUDES, "-x", "c++"],
    ["c++", "-shared", "-Wl,--no-as-needed", *build.link_flags("phi", "phi_core", "common")],
    "".join(path.read_text() for path in sorted(ROOT.glob("benchmarks/cuda/emulator/*"))),
)
build.load = lambda sources: None
sys.exit(run("check", ["--kernels", "native", *sys.argv[1:]]))
