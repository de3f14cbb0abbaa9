"""Building the simulated GPU, and the environment in which a process has it for a GPU. Imports no Paddle."""

import hashlib
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

from filelock import FileLock

from plsc.cache import cache_folder
from tests.launching import environment

HERE = Path(__file__).parent
PADDLE = Path(importlib.util.find_spec("paddle").origin).parent
COMPILE = [
    *("g++", "-std=c++17", "-O1", "-fPIC", "-w", "-DPADDLE_WITH_CUSTOM_DEVICE"),
    *(
        f"-I{path}"
        for path in (PADDLE / "include", PADDLE / "include/third_party", sysconfig.get_path("include"))
    ),
]


def sources_digest(*paths):
    return hashlib.sha256(b"".join([bytes(PADDLE), *map(Path.read_bytes, sorted(paths))])).hexdigest()[:20]


def plugin():
    """Alone in its folder, all of which Paddle loads."""
    folder = cache_folder() / f"stand-in-{sources_digest(*HERE.glob('*.cc'), *HERE.glob('*.h'))}"
    library = folder / "libstandin.so"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not library.exists():
            link = [f"-L{PADDLE}/libs", "-l:libphi_core.so", "-l:libcommon.so", f"-Wl,-rpath,{PADDLE}/libs"]
            unfinished = folder.with_suffix(".unfinished")
            subprocess.run([*COMPILE, "-shared", *HERE.glob("*.cc"), *link, "-o", unfinished], check=True)
            unfinished.replace(library)
    return library


def with_stand_in(**extra):
    return environment(
        CUSTOM_DEVICE_ROOT=str(plugin().parent),
        PLSC_GPU="tests.gpu.stand_in.device:StandIn",
        FLAGS_use_system_allocator="1",
        OMP_NUM_THREADS="1",
        **extra,
    )
