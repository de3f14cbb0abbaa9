"""Scopes that are freed with their owners, and the variables of the current scope, whole or by rows."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from passes import ir
from plsc import device
from plsc.errors import UserError

_current: ContextVar[Any] = ContextVar("scope", default=None)


def current() -> Any:
    """This thread's `private` scope, or else Paddle's global one."""
    own = _current.get()
    return paddle.static.global_scope() if own is None else own


@contextmanager
def private() -> Iterator[None]:
    """A new current scope for this thread alone. Paddle itself never frees a scope's variables."""
    own = paddle.static.Scope()
    token = _current.set(own)
    try:
        yield
    finally:
        _current.reset(token)
        _free(own)


class Workspace:
    """An executor with a scope of its own. Both are emptied by `close`, or when nobody holds it any more."""

    def __init__(self, place: Any) -> None:
        self.scope = paddle.static.Scope()
        self.executor = paddle.static.Executor(place)
        self.close = weakref.finalize(self, _close, self.executor, self.scope, os.getpid())
        self.close.atexit = False

    def run(self, program: ir.Program, feed: dict[str, Any], value: ir.Value) -> np.ndarray:
        return self.executor.run(program, feed, [value], scope=self.scope)[0]


def _close(executor: Any, scope: Any, owner: int) -> None:
    if os.getpid() == owner:
        ir.forget_programs(executor)
        _free(scope)


def _free(scope: Any) -> None:
    scope.drop_kids()
    scope.erase(scope.local_var_names())
    device.current().release_memory()


def read(name: str) -> np.ndarray:
    return _typed(np.array(_tensor(name)))


def outline(name: str) -> np.ndarray:
    """Read-only zeros with the variable's shape and type. They take no memory, whatever `nbytes` says."""
    shape = _tensor(name).shape()
    can_be_sliced = len(shape) > 0 and 0 not in shape
    dtype = read_rows(name, 0, 0).dtype if can_be_sliced else read(name).dtype
    return np.broadcast_to(np.zeros((), dtype), shape)


def write(name: str, array: np.ndarray) -> None:
    write_to(current(), device.current().place, name, array)


def write_to(scope: Any, place: Any, name: str, array: np.ndarray) -> None:
    scope.var(name).get_tensor().set(_untyped(array), place)


def lend(name: str, other: Any, other_name: str, copy: bool) -> None:
    """Let the scope `other` use this variable's memory, or a copy that it may change."""
    tensor = _tensor(name)
    if copy:
        tensor = tensor._copy(device.current().place)
    other.var(other_name).get_tensor()._share_data_with(tensor)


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
    variable = current().find_var(name)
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
