"""library.cu built and called from Python, with PyTorch's memory and matrix products."""

import ctypes
import hashlib
import os
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from plsc.cache import cache_folder
from plsc.kernels import nvcc

HERE = Path(__file__).parent
EMULATOR = HERE.parents[1] / "tests/gpu/emulator"
KERNELS = Path(nvcc.__file__).parent
_PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)


def _structure(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


# As in kernels/cuda, field for field.
Matrix = _structure("Matrix", data=c_void_p, rows=c_int64, columns=c_int64, transposed=c_bool)
Problem = _structure(
    "Problem",
    **dict.fromkeys(("features", "target", "index"), c_void_p),
    **dict.fromkeys(("batch", "classes"), c_int64),
    **dict.fromkeys(("dim", "sub_centers"), c_int),
    **dict.fromkeys(("scale", "threshold"), c_float),
    **dict.fromkeys(("normalize", "half_products"), c_bool),
    **dict.fromkeys(("cache_bytes", "chunk_logits"), c_int64),
    correction=c_void_p,
)
Table = _structure(
    "Table",
    **dict.fromkeys(("weights", "first", "second", "last_step", "products"), c_void_p),
    width=c_int64,
    slot_width=c_int64,
    bfloat16=c_bool,
)
Upstream = _structure("Upstream", **dict.fromkeys(("statistics", "gradient", "cache"), c_void_p))
Rule = _structure(
    "Rule",
    kind=c_int,
    nesterov=c_bool,
    **dict.fromkeys(("l2", "beta1", "beta2", "epsilon", "decay"), c_float),
    **dict.fromkeys(("lr", "keep", "first_power", "second_power"), c_void_p),
)
StepKey = _structure("StepKey", stream=c_int64, step=c_void_p)
Update = _structure(
    "Update",
    rule=Rule,
    rounding_key=StepKey,
    steps=c_void_p,
    ring=c_int64,
    stale=c_void_p,
    stale_count=c_int64,
)
_Allocate = CFUNCTYPE(c_void_p, c_int64)
_Multiply = CFUNCTYPE(c_void_p, c_int, POINTER(Matrix), POINTER(Matrix))
_Release = CFUNCTYPE(None, c_void_p)
_Caller = _structure("Caller", stream=c_void_p, allocate=_Allocate, multiply=_Multiply, release=_Release)


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def build(emulated: bool, sanitized: bool = False) -> Path:
    """The library for this GPU or, `emulated`, for the CPU. `sanitized` adds ASan to the latter."""
    if emulated:
        command = [
            os.environ.get("CXX", "c++"),
            "-std=c++17",
            "-O1",
            "-fPIC",
            f"-I{EMULATOR}",
            f"-I{KERNELS}",
        ]
        command += [*(["-fsanitize=address"] if sanitized else []), "-x", "c++"]
    else:
        command = [*nvcc.command("sm_{}{}".format(*torch.cuda.get_device_capability())), "-lineinfo"]
    sources = [
        HERE / "library.cu",
        *EMULATOR.glob("*"),
        *KERNELS.glob("cuda/*"),
        KERNELS / "common/math.h",
    ]
    digest = hashlib.sha256(b"".join([repr(command).encode(), *map(Path.read_bytes, sorted(sources))]))
    library = cache_folder() / f"standalone-{digest.hexdigest()[:20]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run([*command, "-shared", sources[0], "-o", unfinished], check=True, env=environment)
        unfinished.replace(library)
    return library


class Library:
    def __init__(self, path: Path, device: str) -> None:
        self.device = device
        self._functions = ctypes.CDLL(str(path))
        self._functions.cache_bytes.restype = self._functions.default_chunk_logits.restype = c_int64
        self.default_chunk_logits: int = self._functions.default_chunk_logits()
        self._functions.launches.restype, self._products = c_int64, 0
        self._held: dict[int, torch.Tensor] = {}  # as bytes, by address
        stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else None
        self._caller = _Caller(
            stream, _Allocate(self.allocate), _Multiply(self._multiply), _Release(self.release)
        )

    def call(self, name: str, *arguments: Any) -> None:
        """Tensors and structures go by address, whole numbers as int64, and others as float."""
        function = getattr(self._functions, name)
        function.restype = c_char_p
        if message := function(*map(_argument, (self._caller, *arguments))):
            raise RuntimeError(f"{name}: {message.decode()}")

    def launches(self) -> int:
        """Of kernels and matrix products, so far."""
        return self._functions.launches() + self._products

    def cache_bytes(self, problem: Any) -> int:
        return self._functions.cache_bytes(ctypes.byref(problem))

    def allocate(self, size: int) -> int:
        memory = torch.empty(max(size, 1), dtype=torch.uint8, device=self.device)
        if self.device == "cpu":
            memory.fill_(0xFF)  # NaN in every type, so that reading what was never written shows
        return self._hold(memory)

    def release(self, start: int) -> None:
        del self._held[start]

    def _hold(self, tensor: torch.Tensor) -> int:
        self._held[tensor.data_ptr()] = tensor.view(-1).view(torch.uint8)
        return tensor.data_ptr()

    def _multiply(self, precision: int, left: Any, right: Any) -> int:
        dtype, self._products = _PRECISIONS[precision], self._products + 1
        return self._hold(self._view(left.contents, dtype) @ self._view(right.contents, dtype))

    def _view(self, matrix: Any, dtype: torch.dtype) -> torch.Tensor:
        start = max(start for start in self._held if start <= matrix.data)
        memory = self._held[start][matrix.data - start :][: matrix.rows * matrix.columns * dtype.itemsize]
        view = memory.view(dtype).view(matrix.rows, matrix.columns)
        return view.T if matrix.transposed else view


def _argument(value: Any) -> Any:
    if value is None or isinstance(value, torch.Tensor):
        return c_void_p(address(value))
    if isinstance(value, int | float):
        return c_int64(value) if isinstance(value, int) else c_float(value)
    return ctypes.byref(value)
