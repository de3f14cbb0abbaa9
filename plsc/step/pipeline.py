"""The passes that a head goes through, in order."""

import logging
from dataclasses import dataclass

import passes
from passes import history, ir
from passes.ir import Program
from plsc.errors import UserError
from plsc.head.graph import HeadGraph
from plsc.head.store import CenterStore
from plsc.step import storage
from plsc.step.native_head import native_head_pass
from plsc.step.update import MomentumRule, row_state

log = logging.getLogger("plsc")


@dataclass(frozen=True)
class Route:
    native: bool
    can_fuse: bool  # nothing but momentum needs the centres' gradient
    unique_indices: bool  # no class comes twice in one update


def optimize_head(
    program: Program, startup: Program, head: HeadGraph, route: Route
) -> tuple[CenterStore, list[passes.Report]]:
    options, tables = head.options, row_state(program, head)
    by_rows, bfloat16 = options.center_update in ("lazy", "sampled"), options.center_dtype == "bfloat16"
    try:
        rule = MomentumRule.of(program, head) if route.native and route.can_fuse and by_rows else None
        reports = passes.optimize_table(
            program,
            head.table_name,
            startup,
            update=options.center_update,
            unique_indices=route.unique_indices,
        )
    except passes.PassError as error:
        if options.center_update == "sampled" or bfloat16:
            setting = "center_dtype: bfloat16" if bfloat16 else "center_update: sampled"
            raise UserError(f"{setting} needs an update by rows, but {error}") from error
        # "lazy" and "sparse_momentum" promise the dense update's numbers, which is all that is left.
        log.warning("every step will update all centres, as center_update: dense does, because %s", error)
        rule, reports = None, []

    held = ir.variables(program)
    store = CenterStore(
        options,
        head.classes,
        tables={key: name for key, name in tables.items() if name in held},
        history={
            field: name for field, name in history.variable_names(head.table_name).items() if name in held
        },
    )
    if route.native:
        reports.append(native_head_pass(program, head, store, rule))
    if bfloat16:
        reports.append(storage.bfloat16_centers_pass(program, head, store))
    if route.native or bfloat16:
        storage.replace_start_values(startup, head, store, route.native)
    return store, reports
