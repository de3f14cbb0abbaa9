"""The reference part of docs/settings.md. `make docs` writes it anew."""

import sys
from pathlib import Path

from pydantic.fields import FieldInfo

from plsc.declarations.checking import allowed
from plsc.declarations.groups import GROUPS

HEADING = "## Reference\n"


def shown_default(field: FieldInfo) -> str:
    value = "" if field.default in (None, {}) else field.default
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def meaning(field: FieldInfo) -> str:
    values = allowed(field)
    return f"{field.description} {values[0].upper()}{values[1:]}." if values else str(field.description)


def with_reference(page: str) -> str:
    lines = [page.partition(HEADING)[0] + HEADING]
    for group in GROUPS:
        lines += [f"### {group.__doc__}\n", "| Setting | Default | Meaning |", "|---|---|---|"]
        lines += [
            f"| `{name}` | {shown_default(each)} | {meaning(each)} |"
            for name, each in group.model_fields.items()
        ]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(with_reference(file.read_text()))
