"""The one owner of a lazy table's variables in a scope.

Rows that lag behind never lie under their own names, except while they are *lent* to code that knows the
history. At other times they are *parked* under NAME@stored, and NAME is empty. Anyone else who asks for NAME,
through `passes.patches`, has the table *opened*: caught up, and put back. A reader that comes by an unknown
way finds no rows at all, and never stale ones.

Catching up would round bfloat16 rows. So a copy of those is opened, and training goes on from the parked rows
unless the copy has been changed.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import paddle

from passes import ir, rows
from passes.errors import PassError
from passes.ir import Program
from passes.lazy.table import LazyRows, LazyTable

# A parameter of any program that holds shards of a table. Its value is the rank that they belong to.
SHARD = "shards@rank"
_STORED = "@stored"
_NOTE = "@lazy"
_CHECKSUM = "@checksum"
_BLOCK_ELEMENTS = 1 << 20

table_of: dict[str, str] = {}  # the table's name, for each variable of any lazy table
_known: list[LazyTable] = []  # NAME@lazy holds a place in this list
# The next three identify a scope by its address.
_locks: dict[int, threading.RLock] = defaultdict(threading.RLock)
_lent: set[tuple[int, str]] = set()
_shards_to_check: set[int] = set()


def catch_up(program: Program, scope: Any = None) -> list[str]:
    """Bring each lazy table of `program` and its optimizer state up to date, and return the tables' names.

    It works in place, and training can continue afterwards. `scope` defaults to the global scope.
    """
    if not ir.is_program(program):
        raise PassError(f"catch_up takes a paddle.static.Program, not {type(program).__name__}")
    scope = paddle.static.global_scope() if scope is None else scope
    tables = [] if ir.is_program_desc(program) else LazyTable.all_in(program)
    return bring_up_to_date(tables, scope)


def bring_up_to_date(tables: list[LazyTable], scope: Any) -> list[str]:
    """Lending them first starts a history that is missing, and honours one that was loaded from a file."""
    with lent(tables, scope):
        names = [lazy.name for lazy in tables]
    open_variables(names, scope)
    return names


def locked(scope: Any) -> threading.RLock:
    return _locks[scope.raw_address()]


def has_business(names: Iterable[str], scope: Any) -> bool:
    """Whether a program that uses these variables needs this module before it runs."""
    return not table_of.keys().isdisjoint(names) or scope.raw_address() in _shards_to_check


@contextlib.contextmanager
def lent(tables: Iterable[LazyTable], scope: Any) -> Iterator[None]:
    """Inside, the stored rows and their history lie under their own names, and other threads wait."""
    address = scope.raw_address()
    with locked(scope), contextlib.ExitStack() as stack:
        if address in _shards_to_check:
            require_own_shards(ir.scope_tensor(scope, SHARD), "the scope")
            _shards_to_check.remove(address)
        for lazy in tables:
            if (address, lazy.name) not in _lent:
                _take_out(lazy, scope)
                _lent.add((address, lazy.name))
                stack.callback(_lent.remove, (address, lazy.name))
                stack.callback(_move, scope, lazy.names, "", _STORED)
        yield


def open_variables(names: Collection[str], scope: Any) -> None:
    """Give these variables, if they are of a lazy table, the values that the dense update would."""
    with locked(scope):
        if SHARD in names:
            _shards_to_check.add(scope.raw_address())
        for table in {table_of[name] for name in names if name in table_of}:
            if lazy := _noted(table, scope):
                _open(lazy, scope)


def require_own_shards(rank: Any, holder: str) -> None:
    if rank is None:
        return
    theirs = np.array(rank).item()
    own = paddle.distributed.get_rank()
    if theirs != own:
        raise PassError(f"{holder} holds rank {theirs}'s shards, and this is rank {own}: load its own file")


def _noted(table: str, scope: Any) -> LazyTable | None:
    note = ir.scope_tensor(scope, table + _NOTE)
    return None if note is None else _known[np.array(note).item()]


def _take_out(lazy: LazyTable, scope: Any) -> None:
    noted = _noted(lazy.name, scope)
    checksum = ir.scope_tensor(scope, lazy.name + _CHECKSUM)
    if noted and ir.scope_tensor(scope, lazy.name + _STORED) is not None:
        if checksum is None:
            is_untouched = all(ir.scope_tensor(scope, name) is None for name in noted.lagging)
        else:
            is_untouched = np.array(checksum).item() == _checksum(noted, scope)
        if is_untouched and noted == lazy:
            _move(scope, lazy.names, _STORED, "")
            if checksum is not None:
                checksum._clear()
            return
        _open(noted, scope)
        for name in (*(name + _STORED for name in noted.names), noted.name + _CHECKSUM):
            ir.tensor_named(scope, name)._clear()
    if any(ir.scope_tensor(scope, name) is None for name in lazy.lagging):
        raise PassError(
            f"{lazy.name} or its optimizer state is not in this scope; run the startup program first"
        )
    ring = ir.scope_tensor(scope, f"{lazy.name}@products")
    if ring is None or tuple(ring.shape()) != lazy.ring:
        _blank_history(lazy, scope)
    if lazy not in _known:
        _known.append(lazy)
    table_of.update(dict.fromkeys(lazy.names, lazy.name))
    ir.tensor_named(scope, lazy.name + _NOTE).set(np.array([_known.index(lazy)]), paddle.CPUPlace())


def _open(lazy: LazyTable, scope: Any) -> None:
    parked = ir.scope_tensor(scope, lazy.name + _STORED)
    if parked is None or ir.scope_tensor(scope, lazy.name + _CHECKSUM) is not None:
        return
    # Someone who kept a tensor from earlier may have set it.
    given = [name for name in lazy.lagging if ir.scope_tensor(scope, name) is not None]
    place = ir.place_of(parked)
    copies = lazy.dtypes[1] == "bfloat16" and not given
    _move(scope, given, "", "@given")
    _move(scope, lazy.names, _STORED, "", copy_to=place if copies else None)
    checksum = ir.tensor_named(scope, lazy.name + _CHECKSUM)
    if copies:
        checksum.set(np.array([-1]), paddle.CPUPlace())
    if (np.array(ir.scope_tensor(scope, f"{lazy.name}@products")) != lazy.law.identity(lazy.ring[1])).any():
        executor = paddle.static.Executor(place)
        count = lazy.shape[lazy.axis]
        block = max(_BLOCK_ELEMENTS // lazy.shape[1 - lazy.axis], 1)
        with ir.static_mode():
            for start in range(0, count, block):
                feed = {"catch_up@rows": np.arange(start, min(start + block, count), dtype=np.int64)}
                executor.run(refreshing(lazy), feed, scope=scope)
        _blank_history(lazy, scope)
    _move(scope, given, "@given", "")
    if copies:
        checksum.set(np.array([_checksum(lazy, scope)]), paddle.CPUPlace())


@functools.cache
def refreshing(lazy: LazyTable) -> Program:
    """The program that catches rows up. Build it early, because only one thread at a time may build."""
    program = paddle.pir.Program()
    with ir.appending_to(program):
        index = paddle.static.data("catch_up@rows", [-1], "int64")
        weights = LazyRows(lazy, program).refresh(index)
        if lazy.name not in lazy.tables:
            table = ir.declare_variable(program, lazy.name, lazy.shape, lazy.dtypes[0])
            rows.write(table, index, weights, lazy.axis)
    return program


def _move(scope: Any, names: Iterable[str], old: str, new: str, copy_to: Any = None) -> None:
    for name in names:
        source = ir.tensor_named(scope, name + old)
        target = ir.tensor_named(scope, name + new)
        if copy_to is None:
            target._share_data_with(source)
            source._clear()
        else:
            target._share_data_with(source._copy(copy_to))


def _blank_history(lazy: LazyTable, scope: Any) -> None:
    for name, array in lazy.blank_history().items():
        ir.tensor_named(scope, name).set(array, ir.place_of(ir.scope_tensor(scope, lazy.name)))


def _checksum(lazy: LazyTable, scope: Any) -> int:
    checksums = [zlib.crc32(np.array(ir.scope_tensor(scope, name)).data) for name in lazy.lagging]
    return zlib.crc32(np.array(checksums).data)
