"""What all passes share: the table is found, the rewrite is all or nothing, and there is a report."""

from __future__ import annotations

from collections.abc import Callable

from passes import ir
from passes.errors import PassError
from passes.ir import Program
from passes.report import Census, Report
from passes.table import Table

# Takes the table and the startup program, and may return a note for the report.
Rewrite = Callable[[Table, Program], "str | None"]


def run_pass(
    name: str, rewrite: Rewrite, program: Program, weight_name: str, startup: Program = None
) -> Report:
    check_programs(name, program, *([] if startup is None else [startup]))
    # A rehearsal on copies meets every refusal, Paddle's own included, before the real programs change.
    copies = [None if each is None else ir.clone(each)[0] for each in (program, startup)]
    table = Table.find(copies[0], weight_name)
    try:
        rewrite(table, copies[1])
    except (ValueError, TypeError, RuntimeError) as error:
        raise PassError(f"Paddle cannot build the row-wise ops for {table.name}: {error}") from error
    table = Table.find(program, weight_name)
    census = Census(program, table.value.shape)
    note = rewrite(table, startup)
    return census.report(name, table.name, note or "")


def check_programs(name: str, *programs: Program) -> None:
    for program in programs:
        if not ir.is_program(program):
            raise PassError(f"{name} takes a paddle.static.Program, not {type(program).__name__}")
        if ir.is_program_desc(program):
            raise PassError(f"{name} needs a PIR program (Paddle 3); this one is a ProgramDesc")


def check_startup(name: str, table: Table, startup: Program) -> None:
    """Swapped or repeated arguments would put the new variables' start values into the training step."""
    if startup is None or any(
        "grad" in ir.kind(op) or ir.kind(op) == "sparse_momentum" for op in startup.global_block().ops
    ):
        raise PassError(f"{name} needs the startup program that creates {table.name} as startup_program")


def already_done(table: Table, name: str) -> str | None:
    """A note if the pass `name` has nothing left to do; a refusal if another has replaced the update."""
    if table.mark in (None, "gather_optimization_pass"):
        return None
    if table.mark in (name, "rows"):
        return "nothing to do: the update already works on rows"
    raise PassError(f"{table.mark} has already given {table.name} another update")
