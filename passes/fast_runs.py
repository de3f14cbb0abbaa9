"""Taking the host's idle work out of `Executor.run`, for the programs that ask for it.

Paddle prints the whole program in every run, to find it in the executor's cache. That takes 20 ms for a large
network, and a GPU has nothing to do meanwhile. Here the text is kept until any program is edited. On a CPU,
Paddle also copies each array that is fed. Here a large one is shared, unless the program writes to it.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle

from passes import ir
from passes.ir import Program

# The methods that edit a program. Those that only add ops show in its number of ops.
_EDITING = re.compile(r"_?(set|replace|erase|remove|move|copy|add|update|optimize|rename|prune)(_.*)?|run")
_EDITORS = ("Program", "Block", "Operation", "OpOperand", "Value", "IfOp", "WhileOp", "PassManager")


@dataclass(frozen=True)
class _Summary:
    state: tuple[int, int]  # the last edit of any program, and this one's number of ops
    digest: str
    read_only_feeds: frozenset[str]


_summaries: WeakKeyDictionary[Program, _Summary | None] = WeakKeyDictionary()
_edits = itertools.count(1)
_last_edit = 0


def speed_up(program: Program) -> None:
    _install()
    _summaries.setdefault(program, None)


def _summary(program: Program) -> _Summary:
    state, summary = (_last_edit, program.num_ops()), _summaries[program]
    if summary is None or summary.state != state:
        feeds = [op.result(0) for op in program.global_block().ops if op.name() == "pd_op.data"]
        read_only = frozenset(feed.name for feed in feeds if not ir.is_overwritten(feed))
        digest = hashlib.sha256(str(program).encode()).hexdigest()
        summary = _summaries[program] = _Summary(state, digest, read_only)
    return summary


@functools.cache
def _install() -> None:
    for owner in (getattr(paddle.base.libpaddle.pir, name) for name in _EDITORS):
        for name, member in list(vars(owner).items()):
            if isinstance(member, property) and member.fset:
                setattr(owner, name, member.setter(_noting(member.fset)))
            elif callable(member) and _EDITING.fullmatch(name):
                setattr(owner, name, _noting(getattr(owner, name)))
    ir.intercept("_get_strong_program_cache_key_for_new_exe", _cache_key)
    ir.intercept("_run_pir_impl", _feeding)


def _noting(edit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(edit)
    def noted(*arguments: Any, **keywords: Any) -> Any:
        global _last_edit
        try:
            return edit(*arguments, **keywords)
        finally:
            _last_edit = next(_edits)

    return noted


def _cache_key(own: Callable[..., str], program: Program, scope: Any, feed: Any, fetch_list: Any) -> str:
    if program not in _summaries:
        return own(program, scope, feed, fetch_list)
    names = paddle.base.executor._get_program_cache_key(feed, fetch_list)
    return f"{_summary(program).digest} {scope.raw_address()} {names}"


def _feeding(own: Callable[..., Any], executor: Any, *, program: Program, feed: Any, **call: Any) -> Any:
    chosen = paddle.static.default_main_program() if program is None else program
    if chosen in _summaries and isinstance(feed, dict) and ir.is_host(executor.place):
        lent = _summary(chosen).read_only_feeds
        feed = {
            name: ir.host_tensor(value) if name in lent and isinstance(value, np.ndarray) else value
            for name, value in feed.items()
        }
    return own(executor, program=program, feed=feed, **call)
