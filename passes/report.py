from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from passes import ir
from passes.ir import Program

# These return a whole table but write none of it, or only some rows.
_NO_FULL_WRITE = ("parameter", "data", "split", "scatter_", "index_put_", "put_along_axis_")


@dataclass(frozen=True)
class Report:
    """What a pass did. Print it for a summary.

    - `removed` and `added` count ops by name.
    - `bytes_saved` is the size of the table-sized tensors that a step no longer writes.
    - `left` is set by `optimize_tables`, and says why the table's update stays dense.
    """

    name: str
    subject: str
    removed: dict[str, int] = field(default_factory=dict)
    added: dict[str, int] = field(default_factory=dict)
    bytes_saved: int = 0
    note: str = ""
    left: str = ""  # by `optimize_tables`: why the table's update stays dense

    def __str__(self) -> str:
        parts = []
        if self.removed:
            parts.append(f"removed {_listing(self.removed)}")
        if self.added:
            parts.append(f"added {_listing(self.added)}")
        if self.bytes_saved:
            parts.append(f"saves writing {self.bytes_saved:,} bytes a step")
        if self.note:
            parts.append(self.note)
        if self.left:
            parts.append(f"left dense: {self.left}")
        return f"{self.name}({self.subject}): {'; '.join(parts) or 'nothing to do'}"


def _listing(counts: dict[str, int]) -> str:
    names = ", ".join(name if count == 1 else f"{name} x{count}" for name, count in sorted(counts.items()))
    total = sum(counts.values())
    noun = "op" if total == 1 else "ops"
    return f"{total} {noun} ({names})"


class Census:
    """Take one before a pass edits `program`; `report` then tells the difference."""

    def __init__(self, program: Program, table_shape: Sequence[int] | None = None) -> None:
        self._program = program
        self._table_shape = table_shape and list(table_shape)
        self._ops, self._bytes = self._count()

    @property
    def older(self) -> Container[int]:
        """The ids of the ops that were there."""
        return self._ops

    def report(self, name: str, subject: str, note: str = "", left: str = "") -> Report:
        ops, written = self._count()
        removed = Counter(kind for key, kind in self._ops.items() if key not in ops)
        added = Counter(kind for key, kind in ops.items() if key not in self._ops)
        return Report(name, subject, dict(removed), dict(added), self._bytes - written, note, left)

    def report_if_changed(self, name: str, subject: str) -> list[Report]:
        report = self.report(name, subject)
        return [report] if report.removed or report.added else []

    def _count(self) -> tuple[dict[int, str], int]:
        ops = list(ir.walk(self._program.global_block()))
        results = [value for op in ops if ir.kind(op) not in _NO_FULL_WRITE for value in op.results()]
        # The loss-scaling ops rewrite a list of gradients, whose elements show only where it is split.
        results += [
            value
            for op in ops
            if op.name() == "builtin.split" and ir.producer(op.operand_source(0)).endswith("_")
            for value in op.results()
        ]
        tensors = [value for value in results if value.initialized() and value.is_dense_tensor_type()]
        written = sum(ir.size_in_bytes(value) for value in tensors if value.shape == self._table_shape)
        return {op.id(): ir.kind(op) for op in ops}, written
