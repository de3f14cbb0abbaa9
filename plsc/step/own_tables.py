"""The embedding tables of a backbone or an extra loss, after the passes.

Reading a lazy table brings its rows up to date, which rounds them differently from the steps that would have
done so. To give the same numbers wherever it is validated or stopped, a run puts the stored rows back.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from passes.lazy import owner
from passes.lazy.table import LazyTable
from plsc import scope
from plsc.process import using_paddle

Arrays = dict[str, np.ndarray]

_PREFIX = "lagging/"  # of their keys in a checkpoint's state


class OwnTables:
    def __init__(self, tables: list[LazyTable]) -> None:
        self._tables = tables
        self._names = [name for table in tables for name in table.names]

    @contextmanager
    def reading(self) -> Iterator[Arrays]:
        """Gives the rows as they are stored, with their history, for a checkpoint's state."""
        with using_paddle(), owner.lent(self._tables, scope.current()):
            stored = {_PREFIX + name: scope.read(name) for name in self._names}
        try:
            yield stored
        finally:
            self.restore(stored)

    def outlines(self) -> Arrays:
        """The shapes and types of what `reading` gives, as `scope.outline` has them."""
        with using_paddle(), owner.lent(self._tables, scope.current()):
            return {_PREFIX + name: scope.outline(name) for name in self._names}

    @staticmethod
    def take_from(state: Arrays) -> Arrays:
        return {key: state.pop(key) for key in list(state) if key.startswith(_PREFIX)}

    @using_paddle()
    def restore(self, stored: Arrays) -> None:
        """A table that was not lazy when these were stored keeps its values."""
        for table in self._tables:
            if all(_PREFIX + name in stored for name in table.names):
                with owner.lent([table], scope.current()):
                    for name in table.names:
                        scope.write(name, stored[_PREFIX + name])
