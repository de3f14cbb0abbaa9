"""A setting in words, for `--help` and the reference page."""

from pydantic.fields import FieldInfo

from plsc.declarations.checking import allowed


def shown_default(field: FieldInfo) -> str:
    value = "" if field.default in (None, {}) else field.default
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def meaning(field: FieldInfo) -> str:
    values = allowed(field)
    return f"{field.description} Values: {values}." if values else str(field.description)
