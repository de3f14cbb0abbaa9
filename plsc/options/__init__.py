"""Every setting, declared once in `groups`. Flags, recipes, the API and the docs read it there."""

from plsc.options.checking import check_fields, checked, default

__all__ = ["check_fields", "checked", "default"]
