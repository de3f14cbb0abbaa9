"""Sending objects to the workers: arrays through a shared file, and a user's code by value if need be."""

import io
import mmap
import os
import pickle
import sys
from types import FunctionType
from typing import Any, BinaryIO

import cloudpickle
import numpy as np

from plsc import own_code
from plsc.errors import UserError

_WAY_ROUND = "num_workers=0 runs them in the trainer itself"


def pack(thing: Any, shared: BinaryIO) -> bytes:
    pickler = _Pickler(out := io.BytesIO(), shared)
    try:
        pickler.dump(thing)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise UserError(f"data or transform cannot be sent to the workers ({error}); {_WAY_ROUND}") from error
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return out.getvalue()


def unpack(shared_file: int, offset: int) -> Any:
    """What a worker writes into an array stays its own."""
    private = mmap.mmap(shared_file, 0, access=mmap.ACCESS_COPY)
    with own_code.running(lambda: f"loading data or transform in a worker ({_WAY_ROUND})"):
        return _Unpickler(private, offset).load()


class _Pickler(cloudpickle.Pickler):
    """Leaves arrays out of the pickle: one that maps a file is named, and any other goes into `shared`."""

    def __init__(self, out: BinaryIO, shared: BinaryIO) -> None:
        super().__init__(out)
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
        is_whole_file = isinstance(item, np.memmap) and isinstance(item.base, mmap.mmap)
        if is_whole_file and item.filename and item.mode != "c" and item.flags.c_contiguous:
            return item.filename, item.offset, item.dtype, item.shape
        if id(item) not in self._places:
            offset = self._shared.seek(-self._shared.tell() % 64, os.SEEK_CUR)
            self._shared.write(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
            self._places[id(item)] = item, (None, offset, item.dtype, item.shape)
        return self._places[id(item)][1]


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
        filename, offset, dtype, shape = place
        if filename:
            return np.memmap(filename, dtype, "r", offset, shape)
        return np.ndarray(shape, dtype, self._shared, offset)
