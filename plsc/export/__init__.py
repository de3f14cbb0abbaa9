"""Writing a checkpoint's backbone as a Paddle inference model, as ONNX, or for arcface_torch."""

from plsc.export.exporting import TOLERANCE, Export, ParityError, export_checkpoint

__all__ = ["TOLERANCE", "Export", "ParityError", "export_checkpoint"]
