"""One setting by itself: its default, the check of a value, and what is allowed, in words."""

import dataclasses
import functools
from numbers import Real
from typing import Annotated, Any, get_args

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from plsc.errors import UserError
from plsc.settings.groups import GROUPS
from plsc.settings.values import OneOf, SomeOf

FIELDS = {name: field for group in GROUPS for name, field in group.model_fields.items()}


def default(name: str) -> Any:
    return FIELDS[name].default


def checked(name: str, value: Any, field: FieldInfo | None = None) -> Any:
    """`value` in the setting's own type. Unlike a flag's, it is never read from text."""
    field = field or FIELDS[name]
    # By the decimal that was written: float32's 0.29 is not float64's.
    given = float(str(value)) if isinstance(value, Real) and "float" in type(value).__name__ else value
    try:
        result = _adapter(field).validate_python(given)
        if not isinstance(value, str) or result == value or SomeOf in map(type, field.metadata):
            return result
    except ValidationError:
        pass
    raise UserError(f"{name} must be {allowed(field) or 'a ' + type(field.default).__name__}, not {value!r}")


def from_text(name: str, text: str) -> Any:
    """As the flag of that name is read."""
    try:
        return _adapter(FIELDS[name]).validate_python(text)
    except ValidationError:
        raise UserError(
            f"{name} is {text[:60]!r}, but must be {allowed(FIELDS[name]) or 'a number'}"
        ) from None


def check_fields(arguments: Any) -> None:
    """Those of a dataclass whose fields are settings. A field that defaults to None may be None."""
    for field in dataclasses.fields(arguments):
        if (value := getattr(arguments, field.name)) is not None or field.default is not None:
            checked(field.name, value)


def allowed(field: FieldInfo) -> str:
    """The choices or the bounds in words, or nothing if there are none."""
    if choices := next((each for each in field.metadata if isinstance(each, OneOf | SomeOf)), None):
        return str(choices)
    ge, gt, le, lt = (
        next((f"{getattr(each, kind):.10g}" for each in field.metadata if hasattr(each, kind)), None)
        for kind in ("ge", "gt", "le", "lt")
    )
    if ge and (le or lt):
        bounds = f"from {ge} to {le or f'below {lt}'}"
    else:
        words = (ge and f"{ge} or more", gt and f"above {gt}", le and f"at most {le}", lt and f"below {lt}")
        bounds = " and ".join(filter(None, words))
    kinds = [field.annotation, *(next(iter(get_args(each)), each) for each in get_args(field.annotation))]
    return f"a whole number, {bounds}" if bounds and int in kinds and "list" not in str(kinds[0]) else bounds


def shown_default(field: FieldInfo) -> str:
    """Nothing if the description says what happens without a value."""
    value = "" if field.default in (None, {}) or "If not set" in str(field.description) else field.default
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def meaning(field: FieldInfo) -> str:
    values = allowed(field)
    return f"{field.description} Values: {values}." if values else str(field.description)


@functools.cache
def _adapter(field: FieldInfo) -> TypeAdapter[Any]:
    declared: Any = Annotated[field.annotation, field]
    return TypeAdapter(declared, config={"allow_inf_nan": False})
