"""A step as it was plainly written, which the passes rewrite."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from passes.ir import Program, Value
from plsc.head.graph import HeadGraph
from plsc.head.store import CenterStore
from plsc.step.gradients import Gradient
from plsc.step.plan import HeadPlan, Plan
from plsc.step.snapshot import Snapshot
from plsc.step.update import Rule


@dataclass
class Draft:
    program: Program
    startup: Program
    plan: Plan
    heads: Sequence[HeadGraph]
    fetchable: Sequence[Value] | None  # inner values that must stay; None for all
    clones: Sequence[Program]  # made after a head was called, such as for evaluation
    # These are set as the backward pass is written.
    snapshot: Snapshot = field(init=False)
    parameters: set[str] = field(init=False)  # those that train, beside the centres and other tables
    gradients: list[Gradient] = field(init=False)
    # These are set as the update is written.
    is_last: Value | None = field(init=False)  # on the host, where runs are accumulated
    applies: Value = field(init=False)  # every op behind it is the update
    skipped: Value = field(init=False)
    merged_rows: set[str] = field(default_factory=set)  # tables whose accumulated rows have no repeats
    rules: dict[str, Rule] = field(default_factory=dict)  # of each native update, by its table's name
    dropped: dict[str, list[str]] = field(default_factory=dict)  # optimizer state that a table does not need

    @property
    def tables(self) -> set[str]:
        return {head.table_name for head in self.heads}

    def laid_out_heads(self) -> Iterator[tuple[HeadGraph, HeadPlan, CenterStore]]:
        for head, plan in zip(self.heads, self.plan.heads, strict=True):
            assert head.store, "update_by_rows comes first"
            yield head, plan, head.store
