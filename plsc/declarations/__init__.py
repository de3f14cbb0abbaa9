"""Every setting, declared once in `groups`. Flags, recipes, the API and the docs read it there."""

from plsc.declarations.checking import check_fields, checked, default

__all__ = ["check_fields", "checked", "default"]
