"""Networks from an NCHW float32 image to an embedding. Paddle is imported only when one is built."""

from plsc.backbones.registry import BACKBONES, Architecture, build_backbone, check_backbone_name

__all__ = ["BACKBONES", "Architecture", "build_backbone", "check_backbone_name"]
