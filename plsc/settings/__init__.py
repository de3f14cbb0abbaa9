"""A run's settings: defaults, under a YAML recipe, under flags. Nothing here imports Paddle."""

from plsc.settings.loading import load_settings
from plsc.settings.schema import Settings

__all__ = ["Settings", "load_settings"]
