"""What a gallery holds at one moment, and the edits that lead from one moment to the next."""

from dataclasses import dataclass, replace

from plsc.errors import UserError
from plsc.search import compatibility
from plsc.search.gallery_file import Origin
from plsc.search.rows import Rows, difference


@dataclass(frozen=True)
class Addition:
    rows: Rows
    alignment: str | None


@dataclass(frozen=True)
class Removal:
    names: tuple[str, ...]


Edit = Addition | Removal


@dataclass(frozen=True)
class Enrolment:
    """A gallery's contents at one moment. It never changes, so a search needs no lock."""

    # Each part is at most half the one before it, so that enrolling does not copy the whole gallery.
    parts: tuple[Rows, ...] = ()
    alignment: str | None = None
    origin: Origin | None = None  # that of the file which it was read from
    is_the_teachers: bool = False

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def after(self, edit: Edit) -> "Enrolment":
        if isinstance(edit, Removal):
            kept = tuple(filter(len, (part.without(*edit.names) for part in self.parts)))
            return replace(self, parts=kept, alignment=self.alignment if kept else None)
        if self.is_the_teachers and self.origin:
            raise UserError(
                f"this gallery holds the embeddings of the teacher {self.origin.model}: enrol with that "
                "model, or into a second gallery"
            )
        alignment = compatibility.combined(self.alignment, edit.alignment)
        parts = [*self.parts, edit.rows]
        while len(parts) > 1 and 2 * len(parts[-1]) > len(parts[-2]):
            parts[-2:] = [Rows.joined(parts[-2:])]
        return replace(self, parts=tuple(parts), alignment=alignment)

    def edits_towards(self, other: "Enrolment") -> list[Edit]:
        removed, added = difference(self.parts, other.parts)
        return [Removal(tuple(removed)), *(Addition(rows, other.alignment) for rows in added)]
