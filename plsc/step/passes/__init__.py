"""The trainer's own passes, and the one list in which all passes run."""

from plsc.step.passes import merged_updates, native_backbone, native_head, rows, skipping, storage

# Each asks the plan whether it has anything to do.
PASSES = (
    rows.update_by_rows,
    native_head.use_native_parts,
    storage.store_in_bfloat16,
    storage.replace_start_values,
    rows.record_tables,
    merged_updates.merge_updates,
    skipping.skip_on_overflow,
    native_backbone.use_native_layers,
)
