"""Pickles of plain data, read without running anything that they name.

NumPy's own constructors would allocate whatever shape a file claims. So they are replaced by classes that
only wrap the bytes that the file really holds.
"""

import functools
import io
import pickle
import pickletools
from typing import Any

import numpy as np

MAX_PICKLE_BYTES = 4 << 30

_NUMBER_TYPES = ("b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8")
_REFUSED_OPCODES = (
    "EMPTY_DICT",
    "DICT",
    "SETITEM",
    "SETITEMS",
    "EMPTY_SET",
    "ADDITEMS",
    "FROZENSET",
    "INST",
    "OBJ",
    "NEWOBJ",
    "NEWOBJ_EX",
    "EXT1",
    "EXT2",
    "EXT4",
    "PERSID",
    "BINPERSID",
    "NEXT_BUFFER",
)


class BadPickle(ValueError):
    """Its message gives only the cause. The caller adds the file."""


class _DataType:
    def __init__(self, code: str | bytes, *_flags: object) -> None:
        text = code.decode() if isinstance(code, bytes) else code
        if text not in _NUMBER_TYPES:
            raise BadPickle("the pickle holds an array of something other than numbers")
        self.dtype = np.dtype(text)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] in (">", b">"):
            self.dtype = self.dtype.newbyteorder(">")


class _Array:
    """A flat view of a pickled array."""

    def __init__(self, *_placeholders: object) -> None:
        self.values: np.ndarray = np.empty(0, np.uint8)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, self.shape, data_type, self.is_fortran, content = state
        self.values = np.frombuffer(content, data_type.dtype)


def _array_from_buffer(
    content: bytes, data_type: _DataType, shape: Any, order: str, *_axes: object
) -> _Array:
    array = _Array()
    array.__setstate__((shape, data_type, order == "F", content))
    return array


def _scalar(data_type: _DataType, content: bytes) -> object:
    return np.frombuffer(content, data_type.dtype).item()


def _same_bytes(content: bytes | str = b"", _encoding: str = "latin1") -> bytes:
    """How Python 3 spells bytes in protocol 2, and a bytearray before protocol 5."""
    return content.encode("latin1") if isinstance(content, str) else content


class PlainUnpickler(pickle.Unpickler):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream, encoding="bytes")
        same_bytes = functools.cache(_same_bytes)  # One long string, used many times, is copied once.
        self._allowed = {
            "numpy.ndarray": _Array,
            "numpy.dtype": _DataType,
            "numpy.core.multiarray._reconstruct": _Array,
            "numpy.core.multiarray.scalar": _scalar,
            "numpy.core.numeric._frombuffer": _array_from_buffer,
            "_codecs.encode": same_bytes,
            "builtins.bytes": same_bytes,
            "builtins.bytearray": same_bytes,
        }

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if key not in self._allowed:
            raise BadPickle(f"the pickle asks for {key[:80]!r}; only lists, bytes and arrays are allowed")
        return self._allowed[key]


def check_lengths(stream: Any, size: int, refused: tuple[str, ...] = ()) -> None:
    """The unpickler trusts lengths and memo slots, and would allocate gigabytes for a damaged one."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        name = opcode.name
        if name in refused:
            raise BadPickle(f"the pickle uses {name}; only lists, bytes and arrays are allowed")
        if name.endswith("PUT") and argument > count + 1:  # type: ignore[operator]
            raise ValueError("memo slot out of range")
        if name == "FRAME" and argument > size:  # type: ignore[operator]
            raise ValueError("frame longer than the file")


def load_plain_data(content: bytes) -> object:
    try:
        check_lengths(content, len(content), _REFUSED_OPCODES)
        return PlainUnpickler(io.BytesIO(content)).load()
    except BadPickle:
        raise
    except Exception as error:  # Unpickling damaged data can raise nearly anything.
        raise BadPickle(f"the pickle is damaged or cut short ({str(error)[:120]})") from None


def as_image_bytes(item: object) -> bytes:
    if isinstance(item, _Array):
        item = item.values
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if isinstance(item, np.ndarray) and item.dtype == np.uint8:
        return item.tobytes()
    raise BadPickle("an image in the pickle is neither bytes nor a uint8 array")


def as_array(item: object) -> np.ndarray:
    if not isinstance(item, _Array):
        raise BadPickle("the pickle holds no array")
    return item.values.reshape(item.shape, order="F" if item.is_fortran else "C")


def as_list(item: object) -> list[Any]:
    if isinstance(item, _Array):
        item = item.values
    if isinstance(item, np.ndarray):
        return item.tolist()
    if isinstance(item, list | tuple):
        return list(item)
    raise BadPickle("the pickle does not hold (images, issame)")
