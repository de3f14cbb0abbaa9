"""The centres' update made to work on the sampled rows, by the passes that anyone's program can use."""

from collections.abc import Iterator
from dataclasses import replace

import passes
from passes import ir
from passes.lazy import owner
from passes.lazy.reading import read_current_rows
from passes.lazy.table import LazyTable
from passes.matching.table import RESERVED, Table
from plsc.errors import UserError
from plsc.head.store import CenterStore
from plsc.step.passes.draft import Draft
from plsc.step.update import Rule, row_state


def update_by_rows(draft: Draft) -> Iterator[passes.Report]:
    program = draft.program
    for number, head in enumerate(draft.heads):
        plan = draft.plan.heads[number]
        name = head.table_name
        tables = row_state(program, head)
        try:
            rule = Rule.of(program, head) if plan.native_rows else None
            unique = draft.plan.optimizing.runs == 1 or name in draft.merged_rows
            reports = passes.optimize_table(
                program, name, draft.startup, update=plan.update, unique_indices=unique
            )
            # The passes' advice is about built-in ops, which the native head replaces.
            for report in reports:
                yield replace(report, note="") if plan.native_rows else report
            if rule:
                draft.rules[name] = rule
        except passes.PassError as error:  # The plan could not foresee this obstacle.
            draft.plan = draft.plan.without_rows(number, str(error))
        held = ir.variables(program)
        lazy = next((each for each in LazyTable.all_in(program) if each.name == name), None)
        if lazy:
            lazy = replace(lazy, dtypes=(head.options.center_dtype,) * len(lazy.dtypes))
        draft.dropped[name] = [each for each in tables.values() if each not in held]
        kept = {key: each for key, each in tables.items() if each in held}
        head.store = CenterStore(head.options, head.classes, kept, lazy)


def record_tables(draft: Draft) -> list[passes.Report]:
    """Run this once the ops on the centres are final. It also lets earlier clones read current rows."""
    for head, _, store in draft.laid_out_heads():
        Table(draft.program, head.table_name, head.table).set_mark(RESERVED, draft.dropped[head.table_name])
        if store.lazy:
            store.lazy.vouch_for(draft.program)
            owner.refreshing(store.lazy)
        for clone in draft.clones:
            if store.lazy:
                read_current_rows(clone, store.lazy)
            elif head.options.center_dtype != "float32" and head.table_name in ir.variables(clone):
                raise UserError("a clone can read bfloat16 centres only with center_update: lazy")
    return []
