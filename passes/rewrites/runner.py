"""What all passes share: the table is found, the rewrite is all or nothing, and there is a report."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from passes import ir, patches
from passes.errors import PassError
from passes.ir import Program
from passes.matching.table import RESERVED, Table
from passes.report import Census, Report

# Takes the table and the startup program, and may return a note for the report.
Rewrite = Callable[[Table, Program], "str | None"]
is_rehearsed = ContextVar("is_rehearsed", default=False)


def run_pass(
    name: str, rewrite: Rewrite, program: Program, weight_name: str, startup: Program = None
) -> Report:
    check_programs(name, program)
    if startup is not None:
        check_programs(name, startup)
    with rehearsed(lambda main, start: _run(name, rewrite, main, weight_name, start), program, startup):
        return _run(name, rewrite, program, weight_name, startup)


@contextlib.contextmanager
def rehearsed(work: Callable[[Program, Program], object], *programs: Program) -> Iterator[None]:
    """Do `work` on copies first, so that any refusal comes before the real programs change.

    Passes that run inside the block are not rehearsed again.
    """
    was_rehearsed = is_rehearsed.get()
    is_rehearsed.set(True)
    try:
        if not was_rehearsed:
            work(*(None if each is None else ir.clone(each)[0] for each in programs))
        yield
    finally:
        is_rehearsed.set(was_rehearsed)


def _run(name: str, rewrite: Rewrite, program: Program, weight_name: str, startup: Program) -> Report:
    table = Table.find(program, weight_name)
    if table.mark == RESERVED:
        raise PassError(f"{table.name} holds a classifier's centres; choose their update with center_update")
    census = Census(program, table.value.shape)
    try:
        note = rewrite(table, startup)
    except (ValueError, TypeError, RuntimeError) as error:
        raise PassError(f"Paddle cannot build the row-wise ops for {table.name}: {error}") from error
    if table.mark not in (None, "sparse_momentum"):
        ir.share_constants(program, census.older)
    patches.speed_up(program)
    return census.report(name, table.name, note or "")


def check_programs(name: str, *programs: Program) -> None:
    for program in programs:
        if not ir.is_program(program):
            raise PassError(f"{name} takes a paddle.static.Program, not {type(program).__name__}")
        if ir.is_program_desc(program):
            raise PassError(f"{name} needs a PIR program (Paddle 3); this one is a ProgramDesc")
        ir.separate(program)


def check_startup(name: str, table: Table, startup: Program) -> None:
    """Swapped or repeated arguments would put the new variables' initial values into the training step."""
    if startup is None or any(
        "grad" in ir.kind(op) or ir.kind(op) == "sparse_momentum" for op in startup.global_block().ops
    ):
        raise PassError(f"{name} needs the startup program that creates {table.name} as startup_program")


def already_done(table: Table, update: str) -> str | None:
    """A note if the table has this update already, and a refusal if it has another."""
    if table.mark in (None, "sparse_momentum"):
        return None
    if table.mark in (update, "rows"):
        return "nothing to do: the update already works on rows"
    raise PassError(f"a pass has already given {table.name} the {table.mark} update")
