"""Native CPU kernels for the convolutional part of a backbone."""

from plsc.kernels.backbone.rewrite import native_backbone_pass

__all__ = ["native_backbone_pass"]
