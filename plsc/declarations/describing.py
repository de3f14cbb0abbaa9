"""A setting in words, for `--help` and the reference page."""

from pydantic.fields import FieldInfo

from plsc.declarations.checking import allowed


def shown_default(field: FieldInfo) -> str:
    """Nothing if the description says what happens without a value."""
    value = "" if field.default in (None, {}) or "If not set" in str(field.description) else field.default
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def meaning(field: FieldInfo) -> str:
    values = allowed(field)
    return f"{field.description} Values: {values}." if values else str(field.description)
