"""Sending objects to the workers: arrays through a shared file, and a user's code by value if need be."""

import io
import mmap
import os
import pickle
import sys
from contextlib import ExitStack
from pathlib import Path
from types import FunctionType
from typing import Any, BinaryIO

import cloudpickle
import numpy as np

from plsc import own_code
from plsc.errors import UserError

_WORKAROUND = "num_workers=0 runs them in the trainer itself"


def pack(thing: Any, shared: BinaryIO, files: ExitStack) -> tuple[bytes, list[int]]:
    """The pickle, and the descriptors that a worker must inherit. They are open as long as `files` is."""
    out = io.BytesIO()
    pickler = _Pickler(out, shared, files)
    try:
        pickler.dump(thing)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"data or transform cannot be sent to the workers ({error}); {_WORKAROUND}"
        ) from error
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return out.getvalue(), pickler.descriptors


def unpack(shared_file: int, offset: int) -> Any:
    """Load what `pack` wrote. A worker's writes into an array are private to that worker."""
    private = mmap.mmap(shared_file, 0, access=mmap.ACCESS_COPY)
    with own_code.running(lambda: f"loading data or transform in a worker ({_WORKAROUND})"):
        return _Unpickler(private, offset).load()


class _Pickler(cloudpickle.Pickler):
    """Leaves arrays out of the pickle: one that maps a file shares it, and any other goes into `shared`."""

    def __init__(self, out: BinaryIO, shared: BinaryIO, files: ExitStack) -> None:
        super().__init__(out)
        self._files = files
        self.descriptors: list[int] = []
        self._shared = shared
        self._places: dict[int, tuple[np.ndarray, tuple[Any, ...]]] = {}
        self.by_value: list[Any] = []

    def reducer_override(self, item: Any) -> Any:
        module = sys.modules.get(item.__module__) if isinstance(item, type | FunctionType) else None
        if (
            module
            and _is_out_of_reach(module)
            and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(module)
            self.by_value.append(module)
        return super().reducer_override(item)

    def persistent_id(self, item: Any) -> tuple[Any, ...] | None:
        if type(item) not in (np.ndarray, np.memmap) or item.dtype.hasobject:
            return None
        if id(item) not in self._places:
            self._places[id(item)] = item, (*self._store(item), item.dtype, item.shape)
        return self._places[id(item)][1]

    def _store(self, array: np.ndarray) -> tuple[int | None, int]:
        """The descriptor of its own file, if it has one, and its offset."""
        if isinstance(array, np.memmap) and (file := _file_of(array)):
            self.descriptors.append(self._files.enter_context(open(file, "rb")).fileno())  # noqa: SIM115
            return self.descriptors[-1], array.offset
        offset = self._shared.seek(-self._shared.tell() % 64, os.SEEK_CUR)
        self._shared.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return None, offset


def _file_of(array: np.memmap) -> str | None:
    """The present name of the file that it maps. Its `filename` may since have been given to another file."""
    if not isinstance(array.base, mmap.mmap) or array.mode == "c" or not array.flags.c_contiguous:
        return None
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        addresses, *_, name = line.split(maxsplit=5)
        start, end = (int(each, 16) for each in addresses.split("-"))
        if start <= array.ctypes.data < end:
            return name if os.path.isfile(name) else None  # A deleted one is listed as "NAME (deleted)".
    return None


def _is_out_of_reach(module: Any) -> bool:
    """Whether a new interpreter could not import it, as when it was loaded from a file by its path."""
    top = module.__name__.partition(".")[0]
    is_a_file = top != "__main__" and getattr(module, "__file__", None)
    return bool(is_a_file) and not any(finder.find_spec(top, None) for finder in sys.meta_path)


class _Unpickler(pickle.Unpickler):
    def __init__(self, shared: mmap.mmap, offset: int) -> None:
        super().__init__(io.BytesIO(shared[offset:]))
        self._shared = shared

    def persistent_load(self, place: Any) -> np.ndarray:
        descriptor, offset, dtype, shape = place
        if descriptor is not None:
            return np.ndarray(shape, dtype, mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), offset)
        return np.ndarray(shape, dtype, self._shared, offset)
