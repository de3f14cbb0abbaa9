"""Compile a family of kernels into a library, and cache that. Nothing here needs Paddle."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from plsc.cache import cache_folder

KERNELS = Path(__file__).parent
_SOURCES = {"cpu": "cpu/operators.cc", "gpu": "cuda/operators.cu"}
_SUFFIXES = (".h", ".cc", ".cuh", ".cu")


class KernelsUnavailable(RuntimeError):
    """The native operators cannot be built here; the message is one line and says why."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.remedy = remedy  # unless that is to install a compiler


@dataclass(frozen=True)
class Toolchain:
    device: str  # "cpu" or "gpu", which chooses a family's loops
    compile: tuple[str, ...]
    link: tuple[str, ...]
    identity: str  # what else decides the result, such as the compiler's version
    headers: tuple[Path, ...] = ()  # folders to include, whose files count like the kernels' own

    def extended(
        self,
        compile: Sequence[str] = (),
        link: Sequence[str] = (),
        identity: str = "",
        headers: Sequence[Path] = (),
    ) -> "Toolchain":
        return replace(
            self,
            compile=(*self.compile, *compile),
            link=(*self.link, *link),
            identity=f"{self.identity} {identity}",
            headers=(*self.headers, *headers),
        )

    def compile_command(self, family: str, output: Path) -> list[str]:
        includes = [f"-I{folder}" for folder in (*self.headers, KERNELS)]
        source = KERNELS / family / _SOURCES[self.device]
        return [
            *self.compile,
            f"-DPLSC_DEVICE={self.device}",
            *includes,
            "-c",
            str(source),
            "-o",
            str(output),
        ]


def families(device: str) -> frozenset[str]:
    """Those that have loops for "cpu" or "gpu"."""
    return frozenset(source.parents[1].name for source in KERNELS.glob(f"*/{_SOURCES[device]}"))


def cpu_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def for_cpu() -> Toolchain:
    """It leaves the OpenMP runtime to the caller's link flags, so that a process has one thread pool."""
    compiler = cpu_compiler()
    # No -ffast-math: the kernels must carry NaN and infinity through to the overflow check.
    flags = (
        "-std=c++17",
        "-O3",
        "-march=native",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fPIC",
        "-fopenmp",
    )
    # The compiler's own macros name its version and every instruction set that -march=native turns on.
    macros = run_compiler([*compiler, "-march=native", "-dM", "-E", "-x", "c++", os.devnull])
    return Toolchain("cpu", (*compiler, *flags), (*compiler, "-shared"), "".join(sorted(macros.splitlines())))


def nvcc() -> str:
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    found = shutil.which("nvcc", path=home / "bin") if "CUDA_HOME" in os.environ else shutil.which("nvcc")
    return found or str(home / "bin/nvcc")


def for_cuda(architecture: str) -> Toolchain:
    """For example for sm_90. CUDA's runtime is linked statically, so it need not be the process's version."""
    flags = ("-std=c++17", "-O3", f"-arch={architecture}", "--expt-relaxed-constexpr", "-Xcompiler", "-fPIC")
    return Toolchain("gpu", (nvcc(), *flags), (nvcc(), *flags, "-shared"), version([nvcc()]))


def version(compiler: list[str]) -> str:
    """The compiler's line with its version."""
    lines = run_compiler([*compiler, "--version"]).splitlines()
    return next((line for line in lines if re.search(r"\d\.\d", line)), compiler[0])


def library(family: str, toolchain: Toolchain) -> Path:
    """Built unless the cache has it, and under a lock, so that ranks that start together build once."""
    path = cache_folder() / f"{family}-{toolchain.device}-{_key(family, toolchain)}.so"
    try:
        if not _is_whole(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not _is_whole(path):
                    _build(family, toolchain, path)
    except OSError as error:
        remedy = "set PLSC_CACHE_DIR to a folder of your own"
        raise KernelsUnavailable(f"cannot use the kernel cache: {error}", remedy) from error
    return path


def run_compiler(command: list[str], log: Path | None = None) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise KernelsUnavailable(f"no compiler: cannot run {command[0]!r}") from error
    if done.returncode == 0:
        return done.stdout
    reason = f"the compiler {command[0]!r} failed"
    if log:
        log.write_text(f"{shlex.join(command)}\n{done.stderr}")
        reason += f"; see {log}"
    raise KernelsUnavailable(reason)


def _key(family: str, toolchain: Toolchain) -> str:
    """Covers the commands and every source but other families', wherever the package is installed."""
    words = [word for word in (*toolchain.compile, *toolchain.link) if not word.startswith(("-I", "-L"))]
    digest = hashlib.sha256(repr((words, toolchain.identity)).encode())
    others = {header.parent for header in KERNELS.glob("*/operators.h")} - {KERNELS / family}
    for folder in (KERNELS, *toolchain.headers):
        for path in sorted(folder.rglob("*")):
            if path.suffix in _SUFFIXES and others.isdisjoint(path.parents):
                digest.update(bytes(path.relative_to(folder)) + path.read_bytes())
    return digest.hexdigest()[:20]


def _build(family: str, toolchain: Toolchain, path: Path) -> None:
    log = path.with_suffix(".log")
    compiled = path.with_suffix(".o")
    unfinished = path.with_suffix(".unfinished")
    run_compiler(toolchain.compile_command(family, compiled), log)
    run_compiler([*toolchain.link, str(compiled), "-o", str(unfinished)], log)
    compiled.unlink()
    path.with_suffix(".sha256").write_bytes(hashlib.sha256(unfinished.read_bytes()).digest())
    unfinished.replace(path)


def _is_whole(path: Path) -> bool:
    """Loading a library that a full disk or a power cut has truncated would kill the process."""
    try:
        return hashlib.sha256(path.read_bytes()).digest() == path.with_suffix(".sha256").read_bytes()
    except FileNotFoundError:
        return False
