"""A rank's centres and their optimizer state in the scope, read and written by ranges of classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from passes import history
from plsc import scope
from plsc.head.options import HeadOptions

Arrays = Mapping[str, np.ndarray]


def current_rows(rows: Arrays, shared: Arrays) -> dict[str, np.ndarray]:
    """Rows as stored -> their values now, in float32."""
    tables = {
        name: array.astype(np.float32, copy=False) for name, array in rows.items() if name != "last_step"
    }
    if "last_step" in rows:
        names = sorted(tables)  # the centres, and then the state in the optimizer's order
        stored = [tables[name] for name in names]
        return dict(
            zip(names, history.current_tables(stored, rows["last_step"], shared["products"]), strict=True)
        )
    return tables


@dataclass(frozen=True)
class CenterStore:
    """`start` and `stop` are class ids within `classes`. Nothing here copies more than the rows asked for."""

    options: HeadOptions
    classes: range
    tables: Mapping[str, str]  # "centers", and the optimizer's state -> the variable's name
    history: Mapping[str, str]  # the variables of passes.history; empty unless the table is lazy

    @property
    def variable_names(self) -> set[str]:
        return {*self.tables.values(), *self.history.values()}

    @property
    def layout(self) -> dict[str, Any]:
        """Stores of the same classes and layout take each other's rows bit for bit."""
        ring, width = np.shape(self.shared().get("products", np.empty((0, history.LINEAR_WIDTH))))
        adam = {} if width == history.LINEAR_WIDTH else {"slot": width}
        return {"tables": sorted(self.tables), "dtype": self.options.center_dtype, "ring": ring, **adam}

    def specs(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of one class's entry in each of the arrays that `read` gives."""
        dtype = np.dtype(ml_dtypes.bfloat16 if self.options.center_dtype == "bfloat16" else np.float32)
        entry = (self.options.sub_centers, self.options.columns)
        lazy = {"last_step": ((), np.dtype(np.int32))} if self.history else {}
        return {**dict.fromkeys(self.tables, (entry, dtype)), **lazy}

    def read(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """The rows as stored. A lazy table's lag behind: see `current`."""
        first, end = self._rows(start, stop)
        return {
            name: scope.read_rows(self._variable(name), first, end).reshape(end - first, *entry)
            for name, (entry, _) in self.specs().items()
        }

    def shared(self) -> dict[str, np.ndarray]:
        """What `current_rows` needs beside the rows."""
        return {field: scope.read(name) for field, name in self.history.items() if field != "last_step"}

    def current(self, start: int, stop: int) -> dict[str, np.ndarray]:
        return current_rows(self.read(start, stop), self.shared())

    def restore_shared(self, shared: Arrays) -> None:
        for field, array in shared.items():
            scope.write(self.history[field], array)

    def restore(self, start: int, rows: Arrays) -> None:
        """Write back what `read` gave, in a store of the same layout."""
        for name, array in rows.items():
            first, _ = self._rows(start, start + len(array))
            flat = array if name == "last_step" else array.reshape(len(array), self.options.width)
            scope.write_rows(self._variable(name), first, flat)

    def assign(self, start: int, values: Arrays) -> None:
        """Give classes these current values. Tables that are not given, or not held, are passed over."""
        count = len(next(iter(values.values())))
        rows = {name: values[name] for name in self.tables if name in values}
        if self.history:
            if len(rows) < len(self.tables):
                rows = {**self.current(start, start + count), **rows}
            shared = self.shared()
            rows["last_step"] = np.full(count, shared["steps"][0] % len(shared["products"]), np.int32)
        self.restore(start, rows)

    def _variable(self, name: str) -> str:
        return self.history[name] if name == "last_step" else self.tables[name]

    def _rows(self, start: int, stop: int) -> tuple[int, int]:
        if not self.classes.start <= start <= stop <= self.classes.stop:
            raise ValueError(f"this rank holds the classes {self.classes}, not {start} to {stop}")
        return start - self.classes.start, stop - self.classes.start
