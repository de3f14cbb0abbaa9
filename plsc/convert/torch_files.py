"""PyTorch's files, read and written without it. Nothing that a file names is imported or called."""

import io
import math
import mmap
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from plsc.data.formats.pickles import BadPickle, PlainUnpickler, check_lengths
from plsc.errors import UserError

_MARK = "model/exported_by_plsc"
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "Float": "<f4",
    "Half": "<f2",
    "Double": "<f8",
    "BFloat16": ml_dtypes.bfloat16,
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is read on demand, because most of a training checkpoint is the optimizer's state."""

    storage: tuple[np.dtype, Callable[[], bytes]]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self) -> np.ndarray:
        dtype, content = self.storage
        try:
            data = content()
            step = dtype.itemsize
            if math.prod(self.shape) * step > len(data):
                raise ValueError("a tensor is larger than its storage")
            # NumPy checks that the view stays inside the buffer.
            return np.ndarray(
                self.shape, dtype, data, self.offset * step, [each * step for each in self.strides]
            )
        except (ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
            raise UserError(f"the file is damaged or cut short ({error})") from None


class _Unpickler(PlainUnpickler):
    def __init__(self, file: Any, storage: Callable[[str], bytes]) -> None:
        super().__init__(file)
        self._storage = storage
        self.dtypes = dict[str, np.dtype]()

    def find_class(self, module: str, name: str) -> Any:
        # These functions are made anew each time, because a pickle can set attributes on what it is given.
        def rebuild_tensor(storage: Any, offset: int, shape: Any, strides: Any, *_: Any) -> StoredTensor:
            return StoredTensor(storage, offset, shape, strides)

        def rebuild_parameter(tensor: StoredTensor, *_: Any) -> StoredTensor:
            return tensor

        if module == "torch" and name.removesuffix("Storage") in _DTYPES:
            return np.dtype(_DTYPES[name.removesuffix("Storage")])
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return rebuild_tensor
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return rebuild_parameter
        if module == "collections" and name == "OrderedDict":
            return OrderedDict
        return _inert(f"{module}.{name}")

    def persistent_load(self, key: Any) -> Any:
        if key[0] != "storage":  # An old file notes the class of a pickled module this way.
            return key[1]
        _, dtype, name, *_ = key
        self.dtypes[name] = dtype
        return dtype, lambda: self._storage(name)


def _inert(name: str) -> type:
    """A class that does nothing. It replaces any other class or function, such as a scheduler or callback."""

    def nothing(*_: Any, **__: Any) -> None:
        pass

    methods = dict.fromkeys(("__init__", "__setstate__", "__call__", "append", "extend", "add"), nothing)
    return type(name, (dict,), {**methods, "__hash__": object.__hash__})


def read_torch(path: Path) -> Any:
    """What `torch.save` was given, with `StoredTensor`s."""
    try:
        with open(path, "rb") as file:
            is_zip = file.read(2) == b"PK"
        return _read_zip(path) if is_zip else _read_old(path)
    except OSError as error:
        if error.errno and error.filename:
            raise
        cause: Exception = error
    except Exception as error:  # Unpickling damaged data can raise nearly anything.
        cause = error
    raise UserError(f"{path} is not a file of torch.save, or it is damaged or cut short ({cause!s:.120})")


def _read_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        index = next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)
        if index is None:
            raise BadPickle("it is a zip archive: unpack it first")
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise BadPickle("it is TorchScript: save the state_dict instead")
        content = archive.read(index)

    def storage(name: str) -> bytes:
        with zipfile.ZipFile(path) as archive:
            return archive.read(f"{index.removesuffix('.pkl')}/{name}")

    check_lengths(io.BytesIO(content), len(content))
    return _Unpickler(io.BytesIO(content), storage).load()


def _read_old(path: Path) -> Any:
    """Before PyTorch 1.6: five pickles, and then each storage behind its length."""
    with open(path, "rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    places: dict[str, slice] = {}
    dtypes: dict[str, np.dtype] = {}

    def following() -> Any:
        start = content.tell()
        check_lengths(content, len(content))
        content.seek(start)
        unpickler = _Unpickler(content, lambda name: content[places[name]])
        value = unpickler.load()
        dtypes.update(unpickler.dtypes)
        return value

    if following() != _OLD_MAGIC:
        raise BadPickle("its first bytes are not those of one")
    _, _, saved, names = (following() for _ in range(4))
    start = content.tell()
    for name in names:
        end = start + 8 + struct.unpack_from("<q", content, start)[0] * dtypes[name].itemsize
        places[name] = slice(start + 8, end)
        start = end
    return saved


def write_state_dict(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Write float32 and int64 arrays. The pickle is built by hand, since `pickle` would import PyTorch."""

    def plain(*values: Any) -> bytes:
        return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)

    def named(module: str, name: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def joined(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    empty = named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    items = []
    with zipfile.ZipFile(path, "w") as archive:
        for number, (key, values) in enumerate(tensors.items()):
            archive.writestr(f"model/data/{number}", values.tobytes())
            kind = named("torch", {"float32": "FloatStorage", "int64": "LongStorage"}[values.dtype.name])
            storage = (
                joined(plain("storage"), kind, plain(str(number), "cpu", values.size)) + pickle.BINPERSID
            )
            strides = tuple(math.prod(values.shape[axis + 1 :]) for axis in range(values.ndim))
            arguments = joined(storage, plain(0, values.shape, strides, False), empty)
            items.append(plain(key) + named("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE)
        content = pickle.PROTO + b"\2" + empty + pickle.MARK + b"".join(items) + pickle.SETITEMS + pickle.STOP
        for name, data in (("data.pkl", content), ("byteorder", b"little"), ("version", b"3\n")):
            archive.writestr(f"model/{name}", data)
        archive.writestr(_MARK, b"")


def is_written_here(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return _MARK in archive.namelist()
