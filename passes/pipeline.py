"""The passes in order."""

from __future__ import annotations

from passes import ir
from passes.amp import amp_pass
from passes.errors import PassError
from passes.gather_optimization import gather_optimization_pass
from passes.ir import Program
from passes.lazy_momentum import lazy_momentum_pass
from passes.report import Report
from passes.runner import check_programs
from passes.sampled_adam import sampled_adam_pass
from passes.sampled_momentum import sampled_momentum_pass
from passes.table import Table

UPDATES = ("lazy", "sparse_momentum", "dense", "sampled")


def optimize_table(
    program: Program,
    weight_name: str,
    startup_program: Program,
    *,
    update: str = "lazy",
    unique_indices: bool = False,
) -> list[Report]:
    """Run every pass that `update` calls for, or, if one of them refuses, none.

    "lazy", "sparse_momentum" and "dense" (no pass) give the same numbers. With "sampled", rows that get no
    gradient stay put; it is the only one of the fast updates that takes Adam and AdamW.
    """
    if update not in UPDATES:
        raise PassError(f"update is {update!r}; it must be one of: {', '.join(UPDATES)}")
    check_programs("optimize_table", program, startup_program)
    if update == "dense":
        return []
    table = Table.find(program, weight_name)
    is_adam = (
        any(ir.kind(op) in ("adam_", "adamw_") for op in table.readers()) or table.mark == "sampled_adam_pass"
    )
    promise = {"unique_indices": unique_indices}

    def run(main: Program, startup: Program) -> list[Report]:
        reports = [amp_pass(main, table.name, **promise)]
        if update == "sampled" and is_adam:
            return [*reports, sampled_adam_pass(main, table.name, **promise)]
        reports.append(gather_optimization_pass(main, table.name, **promise))
        if update != "sparse_momentum":
            last = lazy_momentum_pass if update == "lazy" else sampled_momentum_pass
            reports.append(last(main, table.name, startup, **promise))
        return reports

    run(ir.clone(program)[0], ir.clone(startup_program)[0])
    return run(program, startup_program)
