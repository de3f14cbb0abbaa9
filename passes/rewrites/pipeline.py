"""The passes in order."""

from __future__ import annotations

from collections.abc import Iterator

from passes import ir, patches
from passes.errors import PassError
from passes.ir import Program
from passes.matching.row_gradient import DenseGradient, before_regulariser
from passes.matching.table import RESERVED, Table
from passes.optimizers.momentum import Momentum
from passes.report import Census, Report
from passes.rewrites.amp import amp_pass
from passes.rewrites.exchange import exchange_rows_pass
from passes.rewrites.gather_optimization import gather_optimization_pass
from passes.rewrites.lazy_update import run_lazy_pass
from passes.rewrites.runner import check_programs, check_startup, rehearsed, run_pass
from passes.rewrites.sampled import sampled_adam_pass, sampled_momentum_pass

UPDATES = ("lazy", "sparse_momentum", "dense", "sampled")
# The ops that replace a dense update cost more than it does on a smaller table, or with more ids a row.
_LEAST_ELEMENTS = 1 << 15
_MOST_IDS = 0.25


def optimize_table(
    program: Program,
    weight_name: str,
    startup_program: Program,
    *,
    update: str = "lazy",
    unique_indices: bool = False,
) -> list[Report]:
    """Rewrite one table, whatever its size, and return a `Report` for each pass that ran.

    - `weight_name` is a parameter's name, or a part of one name. An exact match takes precedence.
    - `update` is "lazy", "sampled", "sparse_momentum" or "dense". Only "sampled" changes the results.
    - `unique_indices=True` promises that within a step the indices are distinct and not negative, over all
      lookups that have a gradient. Repeats are then not merged, which saves work and, on a GPU, a wait for
      the host. If the promise is broken, the results are wrong and there is no error.

    If any pass refuses the program, `PassError` is raised and nothing is changed.
    """
    if update not in UPDATES:
        raise PassError(f"update is {update!r}; it must be one of: {', '.join(UPDATES)}")
    check_programs("optimize_table", program, startup_program)
    if update == "dense":
        return []
    table = Table.find(program, weight_name)
    name = table.name
    is_momentum = any(ir.kind(op) in Momentum.op_kinds for op in table.readers())

    def run(main: Program, startup: Program) -> Iterator[Report]:
        yield from exchange_rows_pass(main, name, unique_indices)
        yield amp_pass(main, name, unique_indices=unique_indices)
        if update == "sparse_momentum":
            yield gather_optimization_pass(main, name, unique_indices=unique_indices)
        elif update == "lazy":
            called = "lazy_momentum_pass" if is_momentum else "lazy_adaptive_pass"
            yield run_lazy_pass(called, main, name, startup, unique_indices)
        elif is_momentum:
            yield sampled_momentum_pass(main, name, startup, unique_indices=unique_indices)
        else:
            yield sampled_adam_pass(main, name, unique_indices=unique_indices)

    with rehearsed(lambda main, startup: list(run(main, startup)), program, startup_program):
        return list(run(program, startup_program))


def optimize_tables(program: Program, startup_program: Program) -> list[Report]:
    """Give the lazy update to every table that gains by it. The results stay those of the dense update.

    Returns a `Report` for each trainable parameter that is looked up. If a table stays dense, the report's
    `left` gives the reason and what to do about it.
    """
    check_programs("optimize_tables", program, startup_program)
    patches.speed_up(program)
    variables = ir.variables(program)
    reports = []
    parameters = [each.name for each in program.global_block().all_parameters() if not each.stop_gradient]
    tables = [Table(program, name, variables[name]) for name in parameters]
    if not any(ir.is_optimizer(op) or table.mark for table in tables for op in table.readers()):
        raise PassError("no optimizer op updates a parameter; call optimizer.minimize before optimize_tables")
    for table in tables:
        if table.mark == RESERVED or not (table.is_looked_up or table.mark):
            continue
        check_startup("optimize_tables", table, startup_program)
        census = Census(program, table.value.shape)
        note = "nothing to do: the update already works on rows" if table.mark else ""
        left = "" if note else _why_lazy_is_slower(table)
        if not note and not left:
            try:
                optimize_table(program, table.name, startup_program)
            except PassError as error:
                note = _keep_the_gradient_small(table)
                left = str(error)
        reports.append(census.report("optimize_tables", table.name, note, left))
    return reports


def _why_lazy_is_slower(table: Table) -> str:
    """The reason, or an empty string if the lazy update is faster."""
    lookups = table.lookups()
    forced = "call optimize_table to rewrite it anyway"
    if (ir.known_size(table.value) or 0) < _LEAST_ELEMENTS:
        return f"it has fewer than {_LEAST_ELEMENTS:,} values, so the dense update is faster; {forced}"
    ids = sum(ir.known_size(lookup.index) or 0 for lookup in lookups)
    if ids > _MOST_IDS * max(table.value.shape):
        return f"a step looks up {ids:,} of its {max(table.value.shape):,} rows; {forced}"
    return ""


def _keep_the_gradient_small(table: Table) -> str:
    """Even under a dense update, ranks can exchange only rows, and lookups can share one dense gradient."""

    def join(found: Table, _: Program) -> str | None:
        dense = DenseGradient.reaching(found, *before_regulariser(found.update_op()))
        if len(dense.sources) == 1:
            return None
        dense.densify_last(False)
        return "its lookups share one dense gradient"

    try:
        if exchange_rows_pass(table.program, table.name, False):
            return "ranks exchange its rows"
        return run_pass("", join, table.program, table.name).note
    except PassError:
        return ""
