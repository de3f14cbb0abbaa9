"""Checkpoints, in the format of docs/reference/file-formats.md. Reading one does not import Paddle."""

from plsc.checkpoint.files import DamagedCheckpoint
from plsc.checkpoint.reading import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "DamagedCheckpoint", "open_checkpoint"]
