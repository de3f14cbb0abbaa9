"""The trainer: from settings to checkpoints."""
