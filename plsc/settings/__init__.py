"""Every setting, declared once in `groups`, and a run's values of them. Nothing here imports Paddle."""

from plsc.settings.checking import check_fields, checked, default
from plsc.settings.layers import Layers, Level, load_settings
from plsc.settings.schema import Settings

__all__ = ["Layers", "Level", "Settings", "check_fields", "checked", "default", "load_settings"]
