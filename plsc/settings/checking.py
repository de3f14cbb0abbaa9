"""One setting by itself: its default, the check of a value, and what is allowed, in words."""

import dataclasses
import functools
from numbers import Real
from typing import Annotated, Any, get_args, get_origin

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
    is_float = isinstance(value, Real) and "float" in type(value).__name__
    given = float(str(value)) if is_float else value
    try:
        result = _adapter(field).validate_python(given)
        if not isinstance(value, str) or result == value or SomeOf in map(type, field.metadata):
            return result
    except ValidationError:
        pass
    wanted = allowed(field) or f"a {type(field.default).__name__}"
    raise UserError(f"{name} must be {wanted}, not {value!r}")


def from_text(name: str, text: str) -> Any:
    """Read `text` as the flag of that name is read."""
    try:
        return _adapter(FIELDS[name]).validate_python(text)
    except ValidationError:
        raise UserError(
            f"{name} is {text[:60]!r}, but must be {allowed(FIELDS[name]) or 'a number'}"
        ) from None


def check_fields(arguments: Any) -> None:
    """Check a dataclass whose fields are settings. A field that defaults to None may be None."""
    for field in dataclasses.fields(arguments):
        value = getattr(arguments, field.name)
        if value is not None or field.default is not None:
            checked(field.name, value)


def allowed(field: FieldInfo) -> str:
    """The choices or the bounds in words, or nothing if there are none."""
    for constraint in field.metadata:
        if isinstance(constraint, OneOf | SomeOf):
            return str(constraint)
    bounds = _bounds(field)
    return f"a whole number, {bounds}" if bounds and _is_whole_number(field.annotation) else bounds


def _bounds(field: FieldInfo) -> str:
    def limit(kind: str) -> str | None:
        return next((f"{getattr(each, kind):.10g}" for each in field.metadata if hasattr(each, kind)), None)

    if limit("ge") and limit("le"):
        return f"from {limit('ge')} to {limit('le')}"
    if limit("ge") and limit("lt"):
        return f"from {limit('ge')} to below {limit('lt')}"
    forms = {"ge": "{} or more", "gt": "above {}", "le": "at most {}", "lt": "below {}"}
    return " and ".join(form.format(limit(kind)) for kind, form in forms.items() if limit(kind))


def _is_whole_number(annotation: Any) -> bool:
    """Whether the type is `int`, which may be annotated or optional. A list of them does not count."""
    if get_origin(annotation) is list:
        return False
    return annotation is int or any(_is_whole_number(each) for each in get_args(annotation))


def shown_default(field: FieldInfo) -> str:
    """The default as text, or an empty string if the description says what happens without a value."""
    value = field.default
    if value in (None, {}) or "If not set" in str(field.description):
        return ""
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def meaning(field: FieldInfo) -> str:
    values = allowed(field)
    return f"{field.description} Values: {values}." if values else str(field.description)


@functools.cache
def _adapter(field: FieldInfo) -> TypeAdapter[Any]:
    declared: Any = Annotated[field.annotation, field]
    return TypeAdapter(declared, config={"allow_inf_nan": False})
