"""Reading and writing the variables of the current scope, whole or by rows."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from plsc import device
from plsc.errors import UserError


def read(name: str) -> np.ndarray:
    return _typed(np.array(_tensor(name)))


def write(name: str, array: np.ndarray) -> None:
    write_to(paddle.static.global_scope(), device.current().place, name, array)


def write_to(scope: Any, place: Any, name: str, array: np.ndarray) -> None:
    scope.var(name).get_tensor().set(_untyped(array), place)


def lend(name: str, other: Any, other_name: str, copy: bool) -> None:
    """Let the scope `other` use this variable's memory, or a copy that it may change."""
    tensor = _tensor(name)
    other.var(other_name).get_tensor()._share_data_with(
        tensor._copy(device.current().place) if copy else tensor
    )


def read_rows(name: str, start: int, stop: int) -> np.ndarray:
    """A copy of these rows alone."""
    tensor = _tensor(name)
    if start == stop:
        return _copied(tensor._slice(0, 1))[:0]
    source = tensor._slice(start, stop)
    if not tensor._place().is_cpu_place():
        return _copied(source)
    # Paddle's own copies are aligned, and glibc often cannot fit one where the last was freed: they pile up.
    rows = np.empty(source.shape(), read_rows(name, 0, 0).dtype)
    ctypes.memmove(rows.ctypes.data, source._ptr(), rows.nbytes)
    return rows


def write_rows(name: str, start: int, rows: np.ndarray) -> None:
    """Overwrite rows in place, with no second copy of the variable."""
    tensor = _tensor(name)
    if len(rows) == 0:
        return
    like = read_rows(name, 0, 0)
    if rows.shape[1:] != like.shape[1:] or not 0 <= start <= tensor.shape()[0] - len(rows):
        raise ValueError(f"rows {rows.shape} from {start} do not fit {name} {tensor.shape()}")
    rows = np.ascontiguousarray(rows, like.dtype)
    target = tensor._slice(start, start + len(rows))
    if tensor._place().is_cpu_place():
        ctypes.memmove(target._ptr(), rows.ctypes.data, rows.nbytes)
    else:
        # A slice shares the variable's memory, and `set` reuses memory that is large enough.
        target.set(_untyped(rows), device.current().place)


def _tensor(name: str) -> Any:
    variable = paddle.static.global_scope().find_var(name)
    if variable is None or not variable.get_tensor()._is_initialized():
        raise UserError(f"{name} is not in the current scope: run the startup program first")
    return variable.get_tensor()


def _copied(rows: Any) -> np.ndarray:
    # Given the slice itself, Paddle would copy all the memory that it points into.
    return _typed(np.array(rows._copy(paddle.CPUPlace())))


# Paddle shows bfloat16 to NumPy as uint16.
def _typed(array: np.ndarray) -> np.ndarray:
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def _untyped(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
