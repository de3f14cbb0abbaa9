"""Compile custom operators on first use, cache the library, and call them from a program."""

import hashlib
import os
import re
import shlex
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import paddle
from filelock import FileLock
from paddle import _C_ops
from paddle.base.framework import OpProtoHolder
from paddle.utils.cpp_extension import extension_utils

from plsc.cache import cache_folder
from plsc.kernels import nvcc

PADDLE = Path(paddle.__file__).parent
KERNELS = Path(__file__).parent

# No -ffast-math: the kernels must carry NaN and infinity through to the overflow check.
OPTIMIZE = ["-std=c++17", "-O3", "-march=native", "-fno-math-errno", "-fno-trapping-math"]
INCLUDES = [
    f"-I{folder}"
    for folder in (KERNELS, PADDLE / "include", PADDLE / "include/third_party", sysconfig.get_path("include"))
]

_PADDLES_ATTRIBUTES = ("op_", "with_quant_attr")  # which it adds to every operator

_loaded: dict[tuple[Path, ...], str] = {}


class KernelsUnavailable(RuntimeError):
    """The native operators cannot be built here; the message is one line and says why."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.remedy = remedy  # unless that is to install a compiler


def cpu_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def version(compiler: list[str]) -> str:
    """The compiler's line with its version."""
    lines = run_compiler([*compiler, "--version"]).splitlines()
    return next((line for line in lines if re.search(r"\d\.\d", line)), compiler[0])


def load(sources: Sequence[Path]) -> str:
    """Register the operators of these C++ files, built unless the cache has them. Names the build."""
    key = tuple(sources)
    if key in _loaded:
        return _loaded[key]
    compiler = cpu_compiler()
    # -fopenmp only when compiling: the link takes Paddle's OpenMP runtime, so that there is one thread pool.
    flags = [*OPTIMIZE, "-fPIC", "-fopenmp", "-w", *INCLUDES]
    # The compiler's own macros name its version and every instruction set that -march=native turns on.
    target = run_compiler([*compiler, "-march=native", "-dM", "-E", "-x", "c++", os.devnull])
    link = [*compiler, "-shared", "-Wl,--no-as-needed", *link_flags("iomp5", "dnnl")]
    return register(sources, [*compiler, *flags], link, target)


def load_cuda(source: Path, architecture: str) -> str:
    """Likewise for a CUDA file."""
    if (source,) in _loaded:
        return _loaded[(source,)]
    compile_command, link_command = cuda_commands(architecture)
    return register([source], compile_command, link_command, f"{version([nvcc.program()])} {compile_command}")


def cuda_commands(architecture: str) -> tuple[list[str], list[str]]:
    """To compile, and to link. CUDA's runtime is linked statically, so it need not be Paddle's version."""
    compiler = nvcc.command(architecture)
    link = [
        *compiler,
        "-shared",
        "-Xlinker",
        "--no-as-needed",
        *link_flags("phi", "phi_core", "phi_gpu", "common"),
    ]
    return [*compiler, "-DPADDLE_WITH_CUDA", "-w", *INCLUDES], link


def link_flags(*bundled: str) -> list[str]:
    """Flags that link to Paddle and to those of the named libraries that its wheel bundles."""
    libraries = [PADDLE / "base/libpaddle.so"]
    libraries += [path for name in bundled for path in (PADDLE / "libs").glob(f"lib{name}.so*")]
    return [flag for path in libraries for flag in (f"-L{path.parent}", f"-l:{path.name}")]


def register(
    sources: Sequence[Path], compile_command: list[str], link_command: list[str], target: str
) -> str:
    """Build into the cache under a lock, so that ranks starting together build once, and register."""
    if tuple(sources) in _loaded:
        return _loaded[tuple(sources)]
    digest = hashlib.sha256(f"{paddle.__version__} {paddle.version.commit} {target} {OPTIMIZE}".encode())
    folders = sorted({KERNELS / "common", KERNELS / "cpu", *(source.parent for source in sources)})
    for path in [*sources, *(file for folder in folders for file in sorted(folder.glob("*.*h")))]:
        digest.update(path.read_bytes())
    library = cache_folder() / f"{sources[0].parent.name}-{digest.hexdigest()[:20]}.so"
    try:
        if not _is_whole(library):
            library.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(library.with_suffix(".lock")):
                if not _is_whole(library):
                    _build(sources, compile_command, link_command, library)
    except OSError as error:
        remedy = "set PLSC_CACHE_DIR to a folder of your own"
        raise KernelsUnavailable(f"cannot use the kernel cache: {error}", remedy) from error
    try:
        extension_utils.load_op_meta_info_and_register_op(str(library))
    except (OSError, RuntimeError, ValueError) as error:
        raise KernelsUnavailable(f"what the compiler made does not load; delete {library}") from error
    _loaded[tuple(sources)] = library.stem
    return library.stem


def run_compiler(command: list[str], log: Path | None = None) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise KernelsUnavailable(f"no compiler: cannot run {command[0]!r}") from error
    if done.returncode and log:
        log.write_text(f"{shlex.join(command)}\n{done.stderr}")
    if done.returncode:
        raise KernelsUnavailable(f"the compiler {command[0]!r} failed" + (f"; see {log}" if log else ""))
    return done.stdout


def _build(
    sources: Sequence[Path], compile_command: list[str], link_command: list[str], library: Path
) -> None:
    log, unfinished = library.with_suffix(".log"), library.with_suffix(".unfinished")
    objects = [library.with_suffix(f".{number}.o") for number in range(len(sources))]
    for source, output in zip(sources, objects, strict=True):
        run_compiler([*compile_command, "-c", str(source), "-o", str(output)], log)
    run_compiler([*link_command, *map(str, objects), "-o", str(unfinished)], log)
    for output in objects:
        output.unlink()
    library.with_suffix(".sha256").write_bytes(hashlib.sha256(unfinished.read_bytes()).digest())
    unfinished.replace(library)


def _is_whole(library: Path) -> bool:
    """Loading one that a full disk or a power cut has truncated would kill the process."""
    try:
        return hashlib.sha256(library.read_bytes()).digest() == library.with_suffix(".sha256").read_bytes()
    except FileNotFoundError:
        return False


def call(op_name: str, **arguments: Any) -> list[Any]:
    """Append a custom operator to the program. An optional input may be left out."""
    declared = OpProtoHolder.instance().get_op_proto(op_name)
    names = [each.name.partition("@")[0] for each in declared.inputs]
    names += [each.name for each in declared.attrs if not each.name.startswith(_PADDLES_ATTRIBUTES)]
    if unknown := arguments.keys() - set(names):
        raise TypeError(f"{op_name} takes {names}, not {unknown}")
    return list(_C_ops._run_custom_op(op_name, *map(arguments.get, names)))
