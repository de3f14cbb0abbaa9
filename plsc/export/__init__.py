"""Writing a checkpoint's backbone as a Paddle inference or ONNX model, and running such models."""

from plsc.export.exporting import TOLERANCE, Export, ParityError, export_checkpoint
from plsc.export.runtimes import OnnxEmbedder, PaddleEmbedder

__all__ = ["TOLERANCE", "Export", "OnnxEmbedder", "PaddleEmbedder", "ParityError", "export_checkpoint"]
