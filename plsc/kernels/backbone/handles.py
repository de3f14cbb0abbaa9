"""The Python objects through which callers still refer to a program's values.

A `Value` object is a bare pointer to an op's result. Replacing the op redirects the program's own uses, but
a caller who kept the backbone's output in order to fetch it would be left pointing at the old op.
"""

import gc
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, compress, filterfalse, repeat
from operator import is_
from typing import Any

import paddle

from passes.ir import Value


class Handles:
    """Every `Value` object reachable from Python at the moment of construction."""

    def __init__(self) -> None:
        self._by_value: dict[int, list[Value]] = defaultdict(list)
        for handle in _live_values():
            self._by_value[handle.hash()].append(handle)

    def hold(self, value: Value) -> bool:
        return value.hash() in self._by_value

    def redirect(self, old: Value, new: Value) -> None:
        """Make the program, and all who hold `old`, use `new`."""
        new.set_type(old.type())
        new.stop_gradient = old.stop_gradient
        old.replace_all_uses_with(new)
        for handle in self._by_value.pop(old.hash(), []):
            handle.value_assign(new)


def _live_values() -> list[Value]:
    gc.collect()  # garbage that holds a value would prevent a fusion
    # The collector does not list a Value, nor a dict or tuple of nothing else, nor a running function's
    # variables, so look inside all that it does list, and in the stacks.
    frames = [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    found = gc.get_referents(*gc.get_objects())
    found += [item for frame in frames for item in list(frame.f_locals.values())]
    values = {}
    while found:
        kinds = list(map(type, found))  # millions of objects: every loop over them all stays in C
        values.update({id(item): item for item in _of_kind(found, kinds, paddle.pir.Value)})
        containers = chain(_of_kind(found, kinds, dict), _of_kind(found, kinds, tuple))
        unlisted = {id(item): item for item in filterfalse(gc.is_tracked, containers)}
        found = gc.get_referents(*unlisted.values())
    return list(values.values())


def _of_kind(items: list[Any], kinds: list[type], kind: type) -> Iterator[Any]:
    return compress(items, map(is_, kinds, repeat(kind)))
