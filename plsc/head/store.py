"""A rank's centres and their optimizer state in the scope, read and written by ranges of classes."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import ml_dtypes
import numpy as np

from passes import optimizers
from passes.lazy import history, owner
from passes.lazy.table import LazyTable
from plsc import scope
from plsc.head.options import HeadOptions

Arrays = Mapping[str, np.ndarray]
Method = TypeVar("Method", bound=Callable[..., Any])


def current_rows(rows: Arrays, shared: Arrays) -> dict[str, np.ndarray]:
    """Rows as stored -> their values now, in float32."""
    tables = {name: each.astype(np.float32, copy=False) for name, each in rows.items() if name != "last_step"}
    if "last_step" not in rows:
        return tables
    optimizer = optimizers.with_state(tables.keys() - {"centers"})
    names = [name for name in ("centers", *optimizer.state.values()) if name in tables]
    found = history.current_tables(
        optimizer, [tables[x] for x in names], rows["last_step"], shared["products"]
    )
    return dict(zip(names, found, strict=True))


def _on_stored_rows(method: Method) -> Method:
    @functools.wraps(method)
    def lent(store: "CenterStore", *arguments: Any, **keywords: Any) -> Any:
        with owner.lent([store.lazy] if store.lazy else [], scope.current()):
            return method(store, *arguments, **keywords)

    return cast(Method, lent)


@dataclass(frozen=True)
class CenterStore:
    """`start` and `stop` are class ids within `classes`. Nothing here copies more than the rows asked for."""

    options: HeadOptions
    classes: range
    tables: Mapping[str, str]  # "centers", and the optimizer's state -> the variable's name
    lazy: LazyTable | None

    @property
    def history(self) -> Mapping[str, str]:
        return history.variable_names(self.lazy.name) if self.lazy else {}

    @property
    def variable_names(self) -> set[str]:
        return {*self.tables.values(), *self.history.values()}

    @property
    def layout(self) -> dict[str, Any]:
        """Stores of the same classes and layout take each other's rows bit for bit."""
        ring, width = self.lazy.ring if self.lazy else (0, optimizers.LINEAR_WIDTH)
        layout = {"tables": sorted(self.tables), "dtype": self.options.center_dtype, "ring": ring}
        if width != optimizers.LINEAR_WIDTH:  # Adam's history has wider slots.
            layout["slot"] = width
        return layout

    def specs(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of one class's entry in each of the arrays that `read` gives."""
        dtype = np.dtype(ml_dtypes.bfloat16 if self.options.center_dtype == "bfloat16" else np.float32)
        entry = (self.options.sub_centers, self.options.columns)
        specs: dict[str, tuple[tuple[int, ...], np.dtype]] = dict.fromkeys(self.tables, (entry, dtype))
        if self.history:
            specs["last_step"] = ((), np.dtype(np.int32))
        return specs

    @_on_stored_rows
    def read(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """The rows as stored. The rows of a lazy table may be out of date: see `current`."""
        first, end = self._rows(start, stop)
        return {
            name: scope.read_rows(self._variable(name), first, end).reshape(end - first, *entry)
            for name, (entry, _) in self.specs().items()
        }

    @_on_stored_rows
    def shared(self) -> dict[str, np.ndarray]:
        """What `current_rows` needs beside the rows."""
        return {field: scope.read(name) for field, name in self.history.items() if field != "last_step"}

    @_on_stored_rows
    def current(self, start: int, stop: int) -> dict[str, np.ndarray]:
        return current_rows(self.read(start, stop), self.shared())

    @_on_stored_rows
    def restore_shared(self, shared: Arrays) -> None:
        for field, array in shared.items():
            scope.write(self.history[field], array)

    @_on_stored_rows
    def restore(self, start: int, rows: Arrays) -> None:
        """Write back what `read` gave, in a store of the same layout."""
        for name, array in rows.items():
            first, _ = self._rows(start, start + len(array))
            flat = array if name == "last_step" else array.reshape(len(array), self.options.width)
            scope.write_rows(self._variable(name), first, flat)

    @_on_stored_rows
    def assign(self, start: int, values: Arrays) -> None:
        """Give classes these current values. Tables that are not given, or not held, are skipped."""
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
