"""Programs that were cloned before `minimize`, made to read the centres as they are now."""

from passes import Report, ir
from passes.lazy_table import LazyTable
from passes.reading import read_current_rows
from plsc.errors import UserError
from plsc.step.passes.draft import Draft


def keep_clones_current(draft: Draft) -> list[Report]:
    for head, _, _ in draft.laid_out_heads():
        lazy = LazyTable.find(ir.variables(draft.program), head.table_name)
        for clone in draft.clones:
            if lazy:
                read_current_rows(clone, head.table_name, lazy)
            elif head.options.center_dtype != "float32" and head.table_name in ir.variables(clone):
                raise UserError(
                    "a clone of the program can read bfloat16 centres only with center_update: lazy"
                )
    return []
