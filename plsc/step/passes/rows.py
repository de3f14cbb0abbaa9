"""The centres' update made to work on the sampled rows, by the passes that anyone's program can use."""

from collections.abc import Iterator
from dataclasses import replace

import passes
from passes import history, ir
from plsc.head.store import CenterStore
from plsc.step.passes.draft import Draft
from plsc.step.update import Rule, row_state


def update_by_rows(draft: Draft) -> Iterator[passes.Report]:
    program = draft.program
    for number, head in enumerate(draft.heads):
        plan, name, tables = draft.plan.heads[number], head.table_name, row_state(program, head)
        try:
            rule = Rule.of(program, head) if plan.native_rows else None
            unique = draft.plan.optimizing.runs == 1
            reports = passes.optimize_table(
                program, name, draft.startup, update=plan.update, unique_indices=unique
            )
            # The passes' advice is about stock ops, which the native head replaces.
            yield from (replace(report, note="") if plan.native_rows else report for report in reports)
            draft.rules |= {name: rule} if rule else {}
        except passes.PassError as error:  # Only the program could tell.
            draft.plan = draft.plan.without_rows(number, str(error))
        held = ir.variables(program)
        head.store = CenterStore(
            head.options,
            head.classes,
            tables={key: each for key, each in tables.items() if each in held},
            history={key: each for key, each in history.variable_names(name).items() if each in held},
        )
