"""A run's results, read some runs later, so that the host never waits for the work that it just queued."""

import ctypes
import weakref

import numpy as np

from passes.ir import Value
from plsc import device


class Mailbox:
    """Every run of the program posts float32 `values`. At most `slots` runs may be left uncollected."""

    def __init__(self, values: Value, slots: int) -> None:
        here = device.current()
        self._library = here.kernel_library("update")
        self._library.plsc_open_mailbox.restype = ctypes.c_void_p
        self._library.plsc_collect.restype = ctypes.c_char_p
        (self._size,) = values.shape
        self._address = ctypes.c_void_p(self._library.plsc_open_mailbox(slots, self._size))
        finalizer = weakref.finalize(self, self._library.plsc_close_mailbox, self._address)
        finalizer.atexit = False  # At exit, CUDA may be gone before it would run.
        here.call("post", values=values, mailbox=self._address.value)

    def collect(self) -> np.ndarray:
        """The oldest run's values. It waits for that run, and for no later one."""
        values = np.empty(self._size, np.float32)
        if failure := self._library.plsc_collect(self._address, ctypes.c_void_p(values.ctypes.data)):
            raise RuntimeError(f"cannot read a step's results from the GPU: {failure.decode()}")
        return values
